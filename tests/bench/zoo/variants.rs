//! The ways to train a model, which follow its name in a workload: `gpt+recompute+sgd`.

use burn::optim::SgdConfig;
use nilas_trainer::prelude::*;

#[derive(Clone, Copy, Debug, Default)]
pub struct Variants {
    /// `+f32` trains in `32-true`. Otherwise a GPU trains in `bf16-mixed`.
    pub f32: bool,
    /// `+recompute` recomputes each block in the backward pass.
    pub recompute: bool,
    /// `+read` reads the loss on the host before the backward pass.
    pub read: bool,
    /// `+sgd` trains with SGD and momentum in place of AdamW.
    sgd: bool,
    /// `+muon` trains the blocks' matrices with Muon.
    muon: bool,
    /// `+burn-sgd` trains the final norm with Burn's own SGD, which shouldn't slow the other groups.
    burn_sgd: bool,
}

impl Variants {
    pub fn of(workload: &str) -> Result<Self> {
        let mut variants = Self::default();
        for name in workload.split('+').skip(1) {
            match name {
                "recompute" | "muon" | "burn-sgd" if !workload.starts_with("gpt") => {
                    return Err(Error::invalid(format!("only gpt has the variant +{name}")));
                }
                "f32" => variants.f32 = true,
                "recompute" => variants.recompute = true,
                "read" => variants.read = true,
                "sgd" => variants.sgd = true,
                "muon" => variants.muon = true,
                "burn-sgd" => variants.burn_sgd = true,
                _ => {
                    return Err(Error::invalid(format!(
                        "there is no variant +{name}; use +f32, +recompute, +read, +sgd, +muon \
                         or +burn-sgd"
                    )));
                }
            }
        }
        Ok(variants)
    }

    pub fn optimization(self) -> Optimization {
        let mut optimization = if self.sgd {
            Optimization::new(Sgd::new(0.01).momentum(0.9))
        } else {
            Optimization::new(AdamW::new(1e-4))
        };
        if self.muon {
            let is_hidden_matrix =
                |path: &str| path.starts_with("model.blocks") && path.ends_with("weight");
            optimization = optimization.group(is_hidden_matrix, Muon::new(0.01));
        }
        if self.burn_sgd {
            let sgd = Optimizer::burn(SgdConfig::new().build(), 0.01);
            optimization = optimization.group(|path: &str| path.starts_with("model.norm."), sgd);
        }
        optimization
    }
}
