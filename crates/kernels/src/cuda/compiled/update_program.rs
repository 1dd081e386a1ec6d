//! Traces an optimizer's tensor code once, on tensors that have no memory, and compiles it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{DType, Device, Shape, Tensor};
use burn_fusion::custom::{OperationOutput, TensorIr};
use burn_ir::TensorId;
use nilas_compile::Graph;
use nilas_compile::graph::Op;

use super::handle::Handle;
use super::program::{Program, Settings, load_function};
use super::session::Session;
use crate::base::error::{Error, Result};
use crate::base::update::{Formula, Group, UpdateFunction, stack_dims};
use crate::cuda::bridge::{enqueue, new_id};
use crate::cuda::ffi::launch::Function;
use crate::cuda::gpu::Gpu;
use crate::sources::elementwise_update;

/// Parameters of one shape are stacked up to this many values, which bounds an update's temporary memory.
const MOST_STACKED_VALUES: usize = 1 << 25;

/// The kernels of one parameter group.
pub(crate) struct CompiledUpdate(pub(super) Vec<Batch>);

/// Parameters that share a kernel or a program.
pub(super) struct Batch {
    /// Their indices within the group.
    pub members: Vec<usize>,
    /// Computes each of the kernels' scalars.
    pub formulas: Vec<Formula>,
    pub code: Code,
}

pub(super) enum Code {
    /// One kernel works on parameters of any sizes, where they are.
    Elementwise(Function),
    /// A program works on a stack of this many parameters of one shape.
    Stacked(Arc<Program>, usize),
}

impl CompiledUpdate {
    pub fn new(group: &Group, device: &Device) -> Result<Self> {
        let Group { function, layout, .. } = group;
        let gpu = Gpu::of(device)?;
        let members = (0..layout.shapes.len()).filter(|&member| !layout.ranges[member].is_empty());
        if function.is_elementwise {
            // With a single value, a reduction would leave no trace.
            let (graph, formulas) = trace(function, 1, &[8], device)?;
            if let Some(source) = graph.elementwise_source() {
                let source =
                    elementwise_update(&source, function.state_names.len(), formulas.len());
                let code = Code::Elementwise(load_function(gpu, source.into())?);
                return Ok(Self(vec![Batch { members: members.collect(), formulas, code }]));
            }
        }
        let mut by_shape: Vec<(&Shape, Vec<usize>)> = Vec::new();
        for member in members {
            let shape = &layout.shapes[member];
            match by_shape.iter_mut().find(|(known, _)| *known == shape) {
                Some((_, members)) => members.push(member),
                None => by_shape.push((shape, vec![member])),
            }
        }
        let settings = Settings::for_updates(gpu.index)?;
        let mut batches = Vec::new();
        for (shape, members) in by_shape {
            let most = (MOST_STACKED_VALUES / shape.num_elements()).max(1);
            let count = members.len().div_ceil(members.len().div_ceil(most));
            let (graph, formulas) = trace(function, count, shape, device)?;
            let code = Code::Stacked(Program::of(settings, device, &graph)?, count);
            batches.push(Batch { members, formulas, code });
        }
        Ok(Self(batches))
    }
}

/// Returns the update of a stack of `count` parameters, and the formula for each of its scalars.
///
/// The graph's inputs are the gradient's factor, the weight, the gradient and the states. Its outputs
/// are the new weight and the new states, which are the old ones if the factor is NaN.
fn trace(
    function: &UpdateFunction,
    count: usize,
    shape: &[usize],
    device: &Device,
) -> Result<(Graph, Vec<Formula>)> {
    let gpu = Gpu::of(device)?.index;
    let roles = RefCell::new(HashMap::<TensorId, Op>::new());
    let placeholder = |dims: [usize; 3], role: Op| {
        let tensor = TensorIr::uninit(new_id(gpu), dims.into(), DType::F32);
        roles.borrow_mut().insert(tensor.id, role);
        let made = enqueue(gpu, "nilas_placeholder", [&[], &[tensor]], |_| {});
        Tensor::<3>::from_primitive::<Cube>(made.output())
    };
    let formulas = RefCell::new(Vec::new());
    let scalar = |formula| {
        formulas.borrow_mut().push(formula);
        placeholder([1; 3], Op::Scalar(formulas.borrow().len() - 1))
    };
    let dims = stack_dims(count, shape);
    let run = || -> Result<Vec<_>> {
        let factor = placeholder([1; 3], Op::Input(0));
        let inputs = 1..3 + function.state_names.len();
        let mut old: Vec<_> = inputs.map(|number| placeholder(dims, Op::Input(number))).collect();
        let tensors = [old[0].clone(), old.remove(1) * factor.clone()];
        let new = function.run_with(shape, tensors, old[1..].to_vec(), &scalar)?;
        let is_skipped = factor.is_nan().expand(dims);
        let choose = |(new, old): (Tensor<3>, _)| new.mask_where(is_skipped.clone(), old);
        Ok(function.results(new)?.into_iter().zip(old).map(choose).collect())
    };
    let (outputs, traced) = Session::trace(device, || catch_unwind(AssertUnwindSafe(run)))?;
    let obstacle = |cause: &str| Error::Invalid(format!("its update {cause}"));
    let outputs = outputs.map_err(|_| obstacle("panics"))??;
    let traced = traced.ok_or_else(|| obstacle("has no operations"))?;
    if let Some(name) = traced.fallback {
        return Err(obstacle(&format!("uses {name}, which only Burn can run")));
    }
    let roles = roles.into_inner();
    let inputs: Vec<_> = traced.inputs.iter().map(|id| roles.get(id.as_ref()?).cloned()).collect();
    let number = |output: &Tensor<3>| {
        let id = Handle::of(output)?.0.id;
        traced.outputs.iter().position(|&own| own == id)
    };
    let outputs: Option<Vec<_>> = outputs.iter().map(number).collect();
    let graph = outputs.and_then(|outputs| traced.graph.rewired(&inputs, &outputs));
    let graph = graph.ok_or_else(|| obstacle("uses random numbers, or a tensor of its own"))?;
    Ok((graph, formulas.into_inner()))
}
