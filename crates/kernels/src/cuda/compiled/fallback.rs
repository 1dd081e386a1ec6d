//! Runs one of a step's operations with Burn's own kernel.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_cubecl::fusion::{CubeFusionHandle, FallbackOperation};
use burn_fusion::stream::Context;
use burn_ir::OperationIr;
use nilas_compile::operation_name;

use crate::base::error::{Error, Result};

/// This happens on Burn's fusion thread, after the user's code has returned. So a failure can't give
/// their line, and it describes the operation well enough to find it.
pub(super) fn run_with_burn(
    context: &mut Context<CubeFusionHandle>,
    description: &OperationIr,
    operation: &dyn FallbackOperation,
) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| operation.run(context))).map_err(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str);
        let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked");
        let inputs = description.inputs().filter_map(|input| context.tensors.get(&input.id));
        let inputs: Vec<_> =
            inputs.map(|input| format!("{}{:?}", input.dtype.name(), &input.shape[..])).collect();
        let (name, inputs) = (operation_name(description), inputs.join(", "));
        Error::from_burn(format!("Burn can't run {name}({inputs}) on a GPU: {cause}"))
    })
}
