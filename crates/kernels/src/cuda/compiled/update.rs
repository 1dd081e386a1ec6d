//! Runs the compiled updates of an optimizer's groups. The GPU itself skips an update that overflowed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType, Tensor};
use burn_ir::ScalarIr;
use nilas_compile::plan::Place;

use super::buffers::allocate_buffers;
use super::calls::Calls;
use super::program::Program;
use super::update_program::{Batch, Code, CompiledUpdate};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;
use crate::base::update::{Gradient, Group, UpdateArgs};
use crate::cuda::bridge::{self, Lease};
use crate::cuda::buffer::Buffer;
use crate::cuda::ffi::launch::{Argument, Function};
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::known::Known;
use crate::cuda::multi_tensor::{
    Part, Table, buffers_of, publish_weights, sum_squares, take_present,
};
use crate::cuda::scope::StreamScope;
use crate::cuda::transfer::PendingCopy;
use crate::sources::{Source, THREADS};

/// `Updated` describes these.
pub(crate) struct Outcome {
    pub squared_norms: PendingCopy,
    pub next_scale: Option<Tensor<1>>,
    pub factor: Option<Tensor<1>>,
    pub known: Option<Arc<Known>>,
}

/// The memory of one parameter's update.
struct Operands<'a> {
    weight: &'a DeviceSlice,
    gradient: &'a Buffer,
    target: &'a Buffer,
    /// Where the parameter starts in each flat state.
    state_offset: usize,
}

/// Parameters that have the same code and scalars, with their group's flat states.
struct Job<'a> {
    scalars: Vec<f32>,
    state: &'a [Arc<Lease>],
    parameters: Vec<Operands<'a>>,
}

/// Replaces the `weights` of the `shard`. The norms are those of the whole gradient.
pub(crate) fn update(
    device: &Device,
    layout: &Layout,
    mut groups: Vec<(&mut Group, &CompiledUpdate)>,
    (shard, weights): (Range<usize>, &mut [AnyTensor]),
    gradient: Gradient,
    args: &UpdateArgs,
) -> Result<Outcome> {
    let mut scope = StreamScope::begin(device)?;
    let is_f32 = weights.iter().all(|weight| weight.dtype() == DType::F32);
    let widen = |weight: &AnyTensor| weight.clone().without_autodiff().widen();
    let mut tensors: Vec<_> = weights.iter().map(widen).collect();
    for (group, _) in &mut groups {
        tensors.extend(group.state.drain(..).map(AnyTensor));
    }
    let first_gradient = tensors.len();
    let is_flat = matches!(gradient, Gradient::Flat(_));
    let parts = match gradient {
        Gradient::Flat(flat) => vec![Some(flat.into())],
        Gradient::Parts(parts) => parts,
    };
    let is_present: Vec<_> = parts.iter().map(Option::is_some).collect();
    tensors.extend(parts.into_iter().flatten());
    let leases = scope.borrow(tensors)?;
    let mut old_states = leases[shard.len()..].iter().cloned();
    let mut states = Vec::new();
    for (group, _) in &groups {
        let own = old_states.by_ref().take(group.function.state_names.len());
        states.push(own.map(|old| scope.writable(old)).collect::<Result<Vec<_>>>()?);
    }
    let gradient_leases = &leases[first_gradient..];
    let gradients = match is_flat {
        true => buffers_of(layout, &gradient_leases[0]).into_iter().map(Some).collect(),
        false => take_present(&is_present, gradient_leases.iter()),
    };

    // The old weights may have other owners. But a gradient that has none is dead once it is read, so the
    // new weights can take its place, and no memory lies idle between updates.
    let overwrites = shard.len() == gradients.len()
        && gradients.iter().all(Option::is_some)
        && gradient_leases.iter().all(|gradient| gradient.exclusive);
    let of_shard = layout.part(shard.clone());
    let flat_target = match overwrites {
        true => gradient_leases.first().filter(|_| is_flat).cloned(),
        false => Some(scope.output([of_shard.len].into(), DType::F32)?),
    };
    let targets = match &flat_target {
        Some(flat) => buffers_of(&of_shard, flat),
        None => gradients.iter().flatten().cloned().collect(),
    };

    let next_scale = args.next_scales.map(|_| scope.output([1].into(), DType::F32)).transpose()?;
    let factor_tensor = args.wants_factor.then(|| scope.output([1].into(), DType::F32));
    let factor_tensor = factor_tensor.transpose()?;
    let count = gradients.len();
    let norms = scope.allocate(count + 2, FloatDType::F32)?;
    let factor = factor_tensor.as_ref().map_or(norms.part(count + 1, 1), |lease| lease.buffer());
    sum_squares(&mut scope, &gradients, args.unscale as f32, &norms)?;
    let [if_finite, otherwise] = args.next_scales.unwrap_or_default();
    let arguments: [&dyn Argument; 8] = [
        &norms.pointer(),
        &(count as u32),
        &factor.pointer(),
        &(args.unscale as f32),
        &(args.max_norm as f32),
        &next_scale.as_ref().map(|scale| scale.memory.pointer()).unwrap_or_default(),
        &if_finite,
        &otherwise,
    ];
    scope.launch(Source::MultiTensor, "check_total", 1, &arguments)?;

    let mut is_updated = vec![false; shard.len()];
    let mut stacked = Vec::new();
    for ((group, compiled), state) in groups.iter().zip(&states) {
        for batch in &compiled.0 {
            for (scalars, members) in members_by_scalars(group, batch, args) {
                let mut job = Job { scalars, state, parameters: Vec::new() };
                for member in members {
                    let index = group.parameters[member];
                    let own = index - shard.start;
                    is_updated[own] = true;
                    job.parameters.push(Operands {
                        weight: &leases[own].memory,
                        gradient: gradients[index].as_ref().expect("it has been filled in"),
                        target: &targets[own],
                        state_offset: group.layout.ranges[member].start,
                    });
                }
                match &batch.code {
                    Code::Elementwise(kernel) => job.run_elementwise(&scope, *kernel, &factor)?,
                    Code::Stacked(program, count) => stacked.push((job, program, *count)),
                }
            }
        }
    }
    let unchanged = (0..shard.len()).filter(|&own| !is_updated[own]);
    scope.copy_all(unchanged.map(|own| (&leases[own].memory, &targets[own].memory)))?;
    let squared_norms = scope.read(&[norms.part(0, count + 1)])?;
    if let Some((_, program, _)) = stacked.first() {
        // Programs run on the stream of compiled steps, where they reuse the step's memory.
        let mut inner = StreamScope::on(program.gpu, device);
        inner.follow_burn()?;
        for (job, program, count) in &stacked {
            job.run_stacked(&mut inner, program, *count, &factor)?;
        }
    }

    let (new_weights, known) = match &flat_target {
        Some(flat) if !shard.is_empty() => {
            let (weights, known) = publish_weights(scope.gpu.index, &of_shard, flat);
            // Narrower weights get memory of their own when they are rounded.
            (weights, is_f32.then_some(known))
        }
        Some(_) => (Vec::new(), None),
        None => (bridge::publish_as(gradient_leases, &layout.shapes), None),
    };
    weights.iter_mut().zip(new_weights).for_each(|(weight, new)| *weight = new);
    for ((group, _), state) in groups.iter_mut().zip(&states) {
        group.state = state.iter().map(|flat| flat.whole().0).collect();
    }
    let [next_scale, factor] = [next_scale, factor_tensor].map(|lease| Some(lease?.whole().0));
    Ok(Outcome { squared_norms, next_scale, factor, known })
}

/// Sorts the members that are to be updated by their scalars, which differ if their steps do.
fn members_by_scalars(
    group: &Group,
    batch: &Batch,
    args: &UpdateArgs,
) -> impl Iterator<Item = (Vec<f32>, Vec<usize>)> {
    let mut by_step = BTreeMap::new();
    for &member in &batch.members {
        if let Some(values) = args.values_of(group, group.parameters[member]) {
            by_step.entry(values.step).or_insert((values, Vec::new())).1.push(member);
        }
    }
    let mut by_bits = BTreeMap::<Vec<u32>, Vec<usize>>::new();
    for (values, members) in by_step.into_values() {
        let bits = batch.formulas.iter().map(|formula| (formula(values) as f32).to_bits());
        by_bits.entry(bits.collect()).or_default().extend(members);
    }
    by_bits.into_iter().map(|(bits, members)| (bytemuck::cast_vec(bits), members))
}

impl Job<'_> {
    fn run_elementwise(
        &self,
        scope: &StreamScope,
        kernel: Function,
        factor: &Buffer,
    ) -> Result<()> {
        let mut parts = Vec::with_capacity(self.parameters.len());
        for &Operands { weight, gradient, target, state_offset } in &self.parameters {
            let mut part = Part::new(Some(gradient), target.len)?;
            part.weight = weight.pointer();
            part.target = target.pointer();
            part.state_offset = state_offset as u64;
            parts.push(part);
        }
        let state = self.state.iter().map(|flat| flat.memory.pointer());
        let pointers: Vec<_> = [factor.pointer()].into_iter().chain(state).collect();
        for table in &Table::of(parts) {
            let mut arguments: Vec<&dyn Argument> = vec![table];
            arguments.extend(pointers.iter().map(|pointer| pointer as &dyn Argument));
            arguments.extend(self.scalars.iter().map(|scalar| scalar as &dyn Argument));
            let sizes = [table.blocks() as u32, THREADS as u32, 0];
            kernel.launch(&scope.gpu.stream, sizes, &arguments)?;
        }
        Ok(())
    }

    /// Copies `count` parameters at a time into the program's inputs, and its outputs back.
    fn run_stacked(
        &self,
        scope: &mut StreamScope,
        program: &Program,
        count: usize,
        factor: &Buffer,
    ) -> Result<()> {
        let plan = &program.plan;
        let memory = allocate_buffers(plan, program.gpu)?;
        let scalars: Vec<_> = self.scalars.iter().map(|&x| ScalarIr::Float(x.into())).collect();
        let bytes = self.parameters[0].target.bytes();
        let stacked = |buffer: usize, place: usize| {
            memory[buffer].as_ref().expect("every buffer has memory").part(place * bytes, bytes)
        };
        let state = |slot: usize, operands: &Operands| {
            self.state[slot].memory.part(operands.state_offset * size_of::<f32>(), bytes)
        };
        for parameters in self.parameters.chunks(count) {
            let mut copies = Vec::new();
            for (buffer, own) in plan.buffers.iter().enumerate() {
                let Place::Input(number) = own.place else { continue };
                if number == 0 {
                    copies.extend(memory[buffer].clone().map(|own| (factor.memory.clone(), own)));
                    continue;
                }
                // A stack that isn't full repeats its parameters, so that it needs no other program.
                for (place, operands) in parameters.iter().cycle().take(count).enumerate() {
                    let source = match number {
                        1 => operands.weight.clone(),
                        2 => operands.gradient.memory.clone(),
                        _ => state(number - 3, operands),
                    };
                    copies.push((source, stacked(buffer, place)));
                }
            }
            scope.copy_all(copies.iter().map(|(from, to)| (from, to)))?;
            Calls { program, memory: &memory, scalars: &scalars }.queue(scope, &plan.steps)?;
            copies.clear();
            for (place, operands) in parameters.iter().enumerate() {
                copies.push((stacked(plan.outputs[0], place), operands.target.memory.clone()));
                for (slot, &buffer) in plan.outputs[1..].iter().enumerate() {
                    copies.push((stacked(buffer, place), state(slot, operands)));
                }
            }
            scope.copy_all(copies.iter().map(|(from, to)| (from, to)))?;
        }
        Ok(())
    }
}
