//! A second rank that needs no process.

use burn::tensor::Tensor;
use nilas_core::{Collective, Pending, Ranks, Result, Transfer};

/// Rank 0 of two whose twin says the same and adds nothing. `note` sees gradients as they leave.
pub fn mirrored(note: impl Fn(&[Tensor<1>]) -> Result<()> + Send + Sync + 'static) -> Ranks {
    Ranks::new(Mirror(note))
}

struct Mirror<F>(F);

impl<F: Fn(&[Tensor<1>]) -> Result<()> + Send + Sync> Collective for Mirror<F> {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        2
    }

    fn exchange(&self, _: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![message.to_vec(); 2])
    }

    fn start(&self, purpose: &str, transfers: Vec<Transfer>) -> Result<Pending> {
        let values: Vec<_> = transfers.into_iter().map(|transfer| transfer.values).collect();
        if purpose == "gradients" {
            self.0(&values)?;
        }
        Ok(Box::new(|| Ok(values)))
    }
}
