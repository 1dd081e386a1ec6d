use burn::tensor::{FloatDType, Tensor};

use super::execute;
use crate::base::any_tensor::{AnyTensor, check_device};
use crate::base::error::{Result, ensure};
#[cfg(feature = "internal-lowering")]
use crate::lowering::Target;
use crate::ops::{Pass, Value};
use crate::program::graph::Program;
use crate::program::plain;
use crate::route::Route;

impl Pass {
    /// Computes the `outputs`, in the pass's float type.
    ///
    /// A mistake made while recording, such as shapes that don't fit, is reported here.
    pub fn run<const N: usize>(&self, outputs: [Value<'_>; N]) -> Result<[Tensor<5>; N]> {
        Ok(self.run_all(&outputs)?.try_into().expect("a program gives one tensor for each output"))
    }

    /// As [`run`](Self::run), for any number of outputs.
    pub fn run_all(&self, outputs: &[Value<'_>]) -> Result<Vec<Tensor<5>>> {
        let tuned = matches!(self.dtype, FloatDType::F32 | FloatDType::F16 | FloatDType::BF16);
        self.run_by(outputs, |program, leaves| {
            let device = leaves[0].device();
            match if tuned { Route::of(&device) } else { Route::Plain } {
                Route::Cpu => execute::run(program, leaves),
                #[cfg(feature = "cuda")]
                Route::Cuda => {
                    super::lowered::run(program, leaves, crate::cuda::target(&device, self.dtype)?)
                }
                Route::Plain => Ok(plain::run(&program, &leaves)),
            }
        })
    }

    /// As [`run_all`](Self::run_all), by the graphs that a GPU would be given.
    #[cfg(feature = "internal-lowering")]
    #[doc(hidden)]
    pub fn run_lowered(&self, outputs: &[Value<'_>], target: Target) -> Result<Vec<Tensor<5>>> {
        self.run_by(outputs, |program, leaves| super::lowered::run(program, leaves, target))
    }

    fn run_by(
        &self,
        outputs: &[Value<'_>],
        run: impl FnOnce(Program, Vec<AnyTensor>) -> Result<Vec<AnyTensor>>,
    ) -> Result<Vec<Tensor<5>>> {
        let recording = self.recording.borrow();
        if let Some(error) = &recording.first_error {
            return Err(error.clone());
        }
        let ids = outputs.iter().map(|output| output.id_in(self)).collect::<Result<Vec<_>>>()?;
        let program = Program::new(self, ids);
        let leaves = recording.leaves.clone();
        let tensors = match leaves.first().map(AnyTensor::device) {
            None => Vec::new(),
            Some(device) => {
                for leaf in &leaves {
                    check_device(&leaf.device(), &device)?;
                    ensure!(leaf.len() > 0, "a pass can't take an empty tensor");
                }
                run(program, leaves)?
            }
        };
        Ok(tensors
            .into_iter()
            .zip(outputs)
            .map(|(tensor, output)| tensor.with_dims(output.dims()))
            .collect())
    }
}
