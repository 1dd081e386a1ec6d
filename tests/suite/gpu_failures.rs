//! Failures that come on Burn's fusion thread, after the user's step has returned.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::module::interpolate;
use burn::tensor::ops::{InterpolateMode, InterpolateOptions};
use nilas_kernels::{compile, gpu};
use nilas_tests::{Need, Result, Suite, program, run};
use nilas_trainer::data::from_fn;
use nilas_trainer::prelude::*;

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Gpu], a_backward_pass_that_burn_lacks_is_compiled_or_named);
    suite.test_with(&[Need::Gpu], a_forward_operation_that_burn_cannot_run_is_named);
    suite.test_with(&[Need::WholeGpu], a_tensor_above_the_compilers_limit_names_its_operation);
    suite.program(make_a_tensor_above_the_limit);
}

#[derive(Module, Debug)]
struct Resizer {
    picture: Param<Tensor<4>>,
}

impl Task for Resizer {
    type Batch = Tensor<2>;

    fn training_step(&mut self, _: Tensor<2>, _: &mut Context) -> nilas_core::Result<Tensor<1>> {
        let options = InterpolateOptions::new(InterpolateMode::Lanczos3).with_output_size([10, 14]);
        Ok(interpolate(self.picture.val(), options).mean())
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(1e-3)))
    }
}

fn a_backward_pass_that_burn_lacks_is_compiled_or_named() -> Result<()> {
    for mode in [Compile::Auto, Compile::Replay, Compile::Off] {
        let builder = Trainer::builder().accelerator(Accelerator::Cuda).devices(1).max_steps(2);
        let mut trainer = builder.compile(mode).enable_checkpointing(false).build()?;
        let picture = Param::from_tensor(Tensor::ones([2, 3, 5, 7], trainer.device()));
        let mut loader = DataLoader::new(from_fn(4, |_, _| Ok([0.0f32])));
        let outcome = trainer.fit(&mut Resizer { picture }, &mut loader, ());
        if matches!(mode, Compile::Off) {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains("interpolate_backward"), "{error}");
        } else {
            outcome?;
        }
    }
    Ok(())
}

fn a_forward_operation_that_burn_cannot_run_is_named() -> Result<()> {
    let device = gpu::open(0)?;
    let picture = Tensor::<4>::ones([1, 3, 5, 7], &device);
    let grid = Tensor::<4>::zeros([1, 2, 2, 2], &device);
    let step = || picture.clone().grid_sample_2d(grid, InterpolateMode::Bicubic).sum();
    let error = compile::step(&device, step).unwrap_err().to_string();
    assert!(error.contains("GridSample2d(f32[1, 3, 5, 7], f32[1, 2, 2, 2])"), "{error}");
    // The device still works.
    assert_eq!(compile::step(&device, || picture.sum())?.into_scalar::<f32>(), 105.0);
    Ok(())
}

fn make_a_tensor_above_the_limit() -> Result<()> {
    let device = gpu::open(0)?;
    let column = Tensor::<2>::ones([1 << 16, 1], &device).cast(burn::tensor::FloatDType::F16);
    let row = column.clone().narrow(0, 0, 1 << 15).transpose();
    compile::step(&device, || column + row)?;
    Ok(())
}

fn a_tensor_above_the_compilers_limit_names_its_operation() -> Result<()> {
    let outcome = run(&mut program(make_a_tensor_above_the_limit))?;
    println!("{outcome}");
    assert!(outcome.stderr.contains("Add has a tensor of shape [65536, 32768]"), "{outcome}");
    Ok(())
}
