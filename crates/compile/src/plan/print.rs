//! A plan's text form: each step with the buffers that it touches, and then the totals.

use std::fmt::{Display, Formatter, Result};

use super::{Place, Plan, Step};

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let megabytes = |bytes: usize| bytes as f64 / 1e6;
        let [mut by_kernels, mut by_calls] = [0, 0];
        for (number, step) in self.steps.iter().enumerate() {
            let bytes = self.bytes_of(step);
            write!(f, "{number}: {}, {:.1} MB", step.label(), megabytes(bytes))?;
            if let Step::Launch(launch) = step {
                by_kernels += bytes;
                write!(f, ", kernel-{}.cu", launch.source)?;
            } else {
                by_calls += bytes;
            }
            for id in self.touched_by(step) {
                let buffer = &self.buffers[id];
                let kind = match buffer.place {
                    Place::Input(_) => "input",
                    Place::Arena(_) | Place::Within(..) => "temp",
                    Place::Tensor | Place::Result => "tensor",
                };
                write!(f, " | {kind}{id}: {}[{}]", buffer.dtype.name(), buffer.len)?;
            }
            writeln!(f)?;
        }
        let tensors = self.buffers.iter().filter(|buffer| buffer.place == Place::Tensor);
        let tensors = tensors.map(|buffer| buffer.bytes()).sum();
        let [by_kernels, by_calls, arena, tensors] =
            [by_kernels, by_calls, self.arena_bytes, tensors].map(megabytes);
        writeln!(f, "Kernels touch {by_kernels:.1} MB, and library calls {by_calls:.1} MB.")?;
        writeln!(f, "The arena takes {arena:.1} MB, and the new tensors {tensors:.1} MB.")
    }
}
