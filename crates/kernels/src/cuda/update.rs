//! Gradient accumulation, norms and AdamW, many parameters to a launch.

use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{DType, Device, FloatDType, Tensor};

use super::bridge::{self, Lease};
use super::buffer::{Buffer, pointer_or_null};
use super::ffi::launch::Argument;
use super::ffi::memory::Pointer;
use super::known::{self, Known};
use super::scope::StreamScope;
use super::staging::PendingRead;
use crate::base::adamw::{AdamWRates, AdamWStep, Gradient, Moments, Updated};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::check_len;
use crate::base::layout::Layout;
use crate::sources::Source;

/// As many as fit a kernel's 4 KiB of parameters.
const PARTS: usize = 60;
const BLOCK_LEN: usize = 4096;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part<'a> {
    slopes: Pointer<'a>,
    weights: Pointer<'a>,
    offset: u64,
    len: u32,
    first_block: u32,
    active: u32,
    rates: AdamWRates,
}

#[repr(C)]
struct Table<'a> {
    parts: [Part<'a>; PARTS],
    count: u32,
}

impl Argument for Table<'_> {}

impl Table<'_> {
    fn blocks(&self) -> usize {
        self.parts.iter().map(|part| (part.len as usize).div_ceil(BLOCK_LEN)).sum()
    }
}

/// `updates` has the weights and the rates of each part, or is empty.
fn tables<'a>(
    layout: &Layout,
    gradients: &'a [Option<Buffer>],
    updates: &[(Pointer<'a>, Option<AdamWRates>)],
) -> Result<Vec<Table<'a>>> {
    let mut all = Vec::new();
    let mut blocks = 0;
    for (index, range) in layout.ranges.iter().enumerate() {
        check_len(range.len())?;
        let (weights, rates) = updates.get(index).copied().unwrap_or_default();
        all.push(Part {
            slopes: pointer_or_null(gradients[index].as_ref()),
            weights,
            offset: range.start as u64,
            len: range.len() as u32,
            first_block: blocks as u32,
            active: rates.is_some().into(),
            rates: rates.unwrap_or_default(),
        });
        blocks += range.len().div_ceil(BLOCK_LEN);
    }
    let table = |parts: &[Part<'a>]| Table {
        parts: std::array::from_fn(|index| parts.get(index).copied().unwrap_or_default()),
        count: parts.len() as u32,
    };
    Ok(all.chunks(PARTS).map(table).collect())
}

/// The next lease for each part that `is_present`.
fn take_present<'a>(
    is_present: &[bool],
    mut leases: impl Iterator<Item = &'a Arc<Lease>>,
) -> Vec<Option<Buffer>> {
    is_present.iter().map(|&is_there| Some(is_there.then(|| leases.next())??.buffer())).collect()
}

fn parts_of(layout: &Layout, flat: &Lease) -> impl Iterator<Item = Lease> {
    let parts = layout.ranges.iter().zip(&layout.shapes);
    parts.map(|(range, shape)| flat.part(range.start * size_of::<f32>(), shape.clone(), DType::F32))
}

pub(crate) fn split(layout: &Layout, flat: Tensor<1>) -> Result<Vec<AnyTensor>> {
    let flat = known::lease(vec![flat.into()])?;
    let parts = bridge::publish(parts_of(layout, &flat[0]).map(|part| part.tensor).collect());
    Ok(parts.into_iter().map(|part| AnyTensor(Tensor::from_primitive::<Cube>(part))).collect())
}

/// The parts of `flat`, whose memory stays known for as long as the second result is kept.
fn publish_weights(gpu: usize, layout: &Layout, flat: &Lease) -> (Vec<AnyTensor>, Arc<Known>) {
    let leases: Vec<_> = parts_of(layout, flat).map(Arc::new).collect();
    let parts = bridge::publish(leases.iter().map(|part| part.tensor.clone()).collect());
    let known = Known::install(gpu, parts.iter().map(|part| part.id).zip(leases).collect());
    (parts.into_iter().map(|part| AnyTensor(Tensor::from_primitive::<Cube>(part))).collect(), known)
}

pub(crate) fn accumulate(
    layout: &Layout,
    sum: Option<Tensor<1>>,
    parts: Vec<Option<AnyTensor>>,
    weight: f32,
    device: &Device,
) -> Result<Tensor<1>> {
    let mut scope = StreamScope::begin(device)?;
    let present: Vec<_> = parts.iter().map(Option::is_some).collect();
    let leases = scope.borrow(parts.into_iter().flatten().chain(sum.map(Into::into)).collect())?;
    let mut leases = leases.iter();
    let parts = take_present(&present, &mut leases);
    let sum = match leases.next() {
        Some(sum) => scope.writable(sum.clone())?,
        None => {
            let sum = scope.output([layout.len].into(), DType::F32)?;
            sum.memory.fill(&scope.gpu.stream, 0)?;
            sum
        }
    };
    for table in &tables(layout, &parts, &[])? {
        scope.launch(
            Source::Update,
            "accumulate",
            table.blocks(),
            &[table, &sum.memory.pointer(), &weight],
        )?;
    }
    Ok(sum.whole().0)
}

/// Queues the sum of squares of each part times `factor`, in a fixed order. `norms` has room for them.
fn sum_squares(
    scope: &mut StreamScope,
    layout: &Layout,
    parts: &[Option<Buffer>],
    factor: f32,
    norms: &Buffer,
) -> Result<()> {
    let tables = tables(layout, parts, &[])?;
    let of_blocks = scope.allocate(tables.iter().map(Table::blocks).sum(), FloatDType::F32)?;
    for (index, table) in tables.iter().enumerate() {
        scope.launch(
            Source::Update,
            "square_blocks",
            table.blocks(),
            &[table, &of_blocks.pointer(), &factor],
        )?;
        let of_parts = norms.part(index * PARTS, table.count as usize);
        scope.launch(
            Source::Update,
            "sum_parts",
            of_parts.len,
            &[table, &of_blocks.pointer(), &of_parts.pointer()],
        )?;
    }
    Ok(())
}

/// Of `f32` tensors on `device`.
pub(crate) fn squared_norms(tensors: Vec<AnyTensor>, device: &Device) -> Result<PendingRead> {
    let mut scope = StreamScope::begin(device)?;
    let layout = Layout::new(tensors.iter().map(AnyTensor::shape));
    let parts: Vec<_> = scope.borrow(tensors)?.iter().map(|lease| Some(lease.buffer())).collect();
    let norms = scope.allocate(parts.len(), FloatDType::F32)?;
    sum_squares(&mut scope, &layout, &parts, 1.0, &norms)?;
    scope.read(&[norms])
}

/// What an update gives beside the weights and the moments.
pub(crate) struct Outcome {
    pub squared_norms: PendingRead,
    pub next_scale: Option<Tensor<1>>,
    pub known: Option<Arc<Known>>,
}

pub(crate) fn adamw(
    layout: &Layout,
    weights: Vec<AnyTensor>,
    gradient: Gradient,
    moments: Moments,
    step: &AdamWStep,
) -> Result<Updated<Outcome>> {
    let mut scope = StreamScope::begin(&moments.first.device())?;
    let in_shard = weights.len();
    let (is_present, gradients) = match gradient {
        Gradient::Flat(flat) => (None, vec![flat.into()]),
        Gradient::Parts(parts) => (
            Some(parts.iter().map(Option::is_some).collect::<Vec<_>>()),
            parts.into_iter().flatten().collect(),
        ),
    };
    let moments = [moments.first, moments.second].map(AnyTensor::from);
    let leases = scope.borrow(weights.into_iter().chain(moments).chain(gradients).collect())?;
    let first = scope.writable(leases[in_shard].clone())?;
    let second = scope.writable(leases[in_shard + 1].clone())?;
    let gradients = &leases[in_shard + 2..];
    // The old weights may have other owners. But a gradient that has none is dead once it is read, so the
    // new weights can take its place, and no memory lies idle between updates.
    let is_flat = is_present.is_none();
    let overwrites = in_shard == layout.ranges.len()
        && (is_flat || gradients.len() == in_shard)
        && gradients
            .iter()
            .all(|gradient| gradient.exclusive && gradient.tensor.dtype == DType::F32);
    let parts = match is_present {
        Some(is_present) => take_present(&is_present, gradients.iter()),
        None => layout
            .ranges
            .iter()
            .map(|range| Some(gradients[0].buffer().part(range.start, range.len())))
            .collect(),
    };
    let of_shard = layout.part(step.shard.clone());
    let updated =
        (!overwrites).then(|| scope.output([of_shard.len].into(), DType::F32)).transpose()?;
    let target = updated.as_ref().map(|updated| updated.memory.pointer()).unwrap_or_default();

    let next_scale = step.next_scales.map(|_| scope.output([1].into(), DType::F32)).transpose()?;

    let count = step.rates.len();
    let norms = scope.allocate(count + 1, FloatDType::F32)?;
    sum_squares(&mut scope, layout, &parts, step.unscale, &norms)?;
    let [if_finite, otherwise] = step.next_scales.unwrap_or_default();
    let choice = next_scale.as_ref().map(|scale| scale.memory.pointer()).unwrap_or_default();
    let arguments: [&dyn Argument; 5] =
        [&norms.pointer(), &(count as u32), &choice, &if_finite, &otherwise];
    scope.launch(Source::Update, "sum_total", 1, &arguments)?;

    let total = norms.part(count, 1);
    let rates = step.rates[step.shard.clone()].iter().copied();
    let updates: Vec<_> = leases.iter().map(|lease| lease.memory.pointer()).zip(rates).collect();
    for table in &tables(&of_shard, &parts[step.shard.clone()], &updates)? {
        let arguments: [&dyn Argument; 8] = [
            table,
            &target,
            &first.memory.pointer(),
            &second.memory.pointer(),
            &total.pointer(),
            &step.unscale,
            &step.max_norm,
            &step.max_value,
        ];
        scope.launch(Source::Update, "adamw", table.blocks(), &arguments)?;
    }
    let squared_norms = scope.read(&[norms])?;
    let (weights, known) = match updated.as_ref().or(gradients.first().filter(|_| is_flat)) {
        Some(flat) => {
            let (weights, known) = publish_weights(scope.gpu.index, &of_shard, flat);
            (weights, Some(known))
        }
        None => (bridge::publish_as(gradients, &layout.shapes), None),
    };
    let moments = Moments { first: first.whole().0, second: second.whole().0 };
    let next_scale = next_scale.map(|scale| scale.whole().0);
    Ok((weights, moments, Outcome { squared_norms, next_scale, known }))
}
