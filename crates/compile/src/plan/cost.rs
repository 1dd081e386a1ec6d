//! How much memory a step touches and how much arithmetic it does, for dumps and reports.

use burn_std::DType;

use super::{BufferId, Launch, Matmul, Plan, Product, Step};

impl Plan {
    /// The buffers that the step reads or writes, each once.
    pub(super) fn touched_by(&self, step: &Step) -> Vec<BufferId> {
        let mut buffers = step.buffers();
        buffers.sort_unstable();
        buffers.dedup();
        buffers
    }

    /// What the step moves, if that is known, and otherwise the size of those buffers.
    pub fn bytes_of(&self, step: &Step) -> usize {
        if let Step::Launch(Launch { moved_bytes: Some(bytes), .. }) = step {
            return *bytes;
        }
        self.touched_by(step).iter().map(|&id| self.buffers[id].bytes()).sum()
    }

    /// The multiplications and additions of a library call, and the size of its factors' type.
    pub fn arithmetic_of(&self, step: &Step) -> Option<(usize, usize)> {
        match step {
            Step::Matmul(Matmul { product, .. }) => {
                let Product { batch, rows, columns, depth, dtype, fp8, .. } = *product;
                let dtype = if fp8.is_some() { DType::U8 } else { dtype };
                Some((2 * batch * rows * columns * depth, dtype.size()))
            }
            Step::Convolve(step) => {
                let [_, filter, output] = step.shapes;
                let terms: usize = output.iter().chain(&filter[1..]).product();
                Some((2 * terms, self.buffers[step.operands[0]].dtype.size()))
            }
            Step::Launch(_) | Step::Fallback(_) => None,
        }
    }
}
