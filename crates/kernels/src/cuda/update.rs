//! Gradient accumulation, norms and AdamW, many parameters to a launch.

use burn::tensor::{DType, Device, FloatDType, Tensor};

use super::bridge::Lease;
use super::buffer::Buffer;
use super::ffi::launch::Argument;
use super::ffi::memory::Pointer;
use super::kernel::Source;
use super::scope::{StreamScope, check_len};
use super::staging::PendingRead;
use crate::base::adamw::{AdamWRates, AdamWStep, Moments, Updated};
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::layout::Layout;

/// As many as fit a kernel's 4 KiB of parameters.
const PARTS: usize = 64;
const BLOCK_LEN: usize = 4096;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part<'a> {
    values: Pointer<'a>,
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

fn tables<'a>(
    layout: &Layout,
    parts: impl Iterator<Item = (Pointer<'a>, Option<AdamWRates>)>,
) -> Result<Vec<Table<'a>>> {
    let mut all = Vec::new();
    let mut blocks = 0;
    for ((values, rates), range) in parts.zip(&layout.ranges) {
        check_len(range.len())?;
        all.push(Part {
            values,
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

fn parts_of(layout: &Layout, flat: &Lease) -> Vec<AnyTensor> {
    let parts = layout.ranges.iter().zip(&layout.shapes);
    flat.parts(
        parts.map(|(range, shape)| (range.start * size_of::<f32>(), shape.clone(), DType::F32)),
    )
}

pub(crate) fn split(layout: &Layout, flat: Tensor<1>) -> Result<Vec<AnyTensor>> {
    Ok(parts_of(layout, &super::bridge::lease(vec![flat.into()])?[0]))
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
    let mut pointers = Vec::new();
    for is_present in present {
        let lease = if is_present { leases.next() } else { None };
        pointers.push((lease.map(|lease| lease.memory.pointer()).unwrap_or_default(), None));
    }
    let sum = match leases.next() {
        Some(sum) => scope.writable(sum.clone())?,
        None => {
            let sum = scope.output([layout.len].into(), DType::F32)?;
            sum.memory.fill(&scope.gpu.stream, 0)?;
            sum
        }
    };
    for table in &tables(layout, pointers.into_iter())? {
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
    parts: &[Buffer],
    factor: f32,
    norms: &Buffer,
) -> Result<()> {
    let tables = tables(layout, parts.iter().map(|part| (part.pointer(), None)))?;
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
    let parts: Vec<_> = scope.borrow(tensors)?.iter().map(|lease| lease.buffer()).collect();
    let norms = scope.allocate(parts.len(), FloatDType::F32)?;
    sum_squares(&mut scope, &layout, &parts, 1.0, &norms)?;
    scope.read(&[norms])
}

pub(crate) fn adamw(
    layout: &Layout,
    weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    moments: Moments,
    step: &AdamWStep,
) -> Result<Updated<PendingRead>> {
    let mut scope = StreamScope::begin(&gradient.device())?;
    let in_shard = weights.len();
    let flats = [gradient, moments.first, moments.second].map(AnyTensor::from);
    let leases = scope.borrow(weights.into_iter().chain(flats).collect())?;
    let gradient = leases[in_shard].buffer();
    let first = scope.writable(leases[in_shard + 1].clone())?;
    let second = scope.writable(leases[in_shard + 2].clone())?;
    // The old weights may have other owners, and writing beside them moves no more bytes.
    let of_shard = layout.part(step.shard.clone());
    let updated = scope.output([of_shard.len].into(), DType::F32)?;

    let count = step.rates.len();
    let norms = scope.allocate(count + 1, FloatDType::F32)?;
    let parts: Vec<_> =
        layout.ranges.iter().map(|range| gradient.part(range.start, range.len())).collect();
    sum_squares(&mut scope, layout, &parts, step.unscale, &norms)?;
    scope.launch(Source::Update, "sum_total", 1, &[&norms.pointer(), &(count as u32)])?;

    let total = norms.part(count, 1);
    let gradient = gradient.skip(layout.start_of(step.shard.start));
    let rates = step.rates[step.shard.clone()].iter().copied();
    for table in &tables(&of_shard, leases.iter().map(|lease| lease.memory.pointer()).zip(rates))? {
        let arguments: [&dyn Argument; 9] = [
            table,
            &gradient.pointer(),
            &updated.memory.pointer(),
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
    let weights = parts_of(&of_shard, &updated);
    Ok((weights, Moments { first: first.whole().0, second: second.whole().0 }, squared_norms))
}
