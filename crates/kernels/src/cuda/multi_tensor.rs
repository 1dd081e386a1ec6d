//! Sums and norms of many tensors, with few launches.

use std::sync::Arc;

use burn::backend::Cube;
use burn::tensor::{DType, Device, FloatDType, Tensor};

use super::bridge::{self, Lease};
use super::buffer::{Buffer, pointer_or_null};
use super::ffi::launch::Argument;
use super::ffi::memory::Pointer;
use super::known::{self, Known};
use super::scope::StreamScope;
use super::transfer::PendingCopy;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::Result;
use crate::base::geometry::check_len;
use crate::base::layout::Layout;
use crate::sources::Source;

/// A kernel's parameters have 4 KiB, and this leaves room for an optimizer's own.
const PARTS: usize = 88;
const BLOCK_LEN: usize = 4096;

/// One tensor of a launch. `table.cu` declares the same fields.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Part<'a> {
    pub gradient: Pointer<'a>,
    pub weight: Pointer<'a>,
    pub target: Pointer<'a>,
    pub state_offset: u64,
    len: u32,
    first_block: u32,
}

impl<'a> Part<'a> {
    pub fn new(gradient: Option<&'a Buffer>, len: usize) -> Result<Self> {
        check_len(len)?;
        Ok(Self { gradient: pointer_or_null(gradient), len: len as u32, ..Self::default() })
    }
}

#[repr(C)]
pub(super) struct Table<'a> {
    parts: [Part<'a>; PARTS],
    count: u32,
}

impl Argument for Table<'_> {}

impl<'a> Table<'a> {
    /// Returns one table for each launch that the parts need.
    pub fn of(mut parts: Vec<Part<'a>>) -> Vec<Self> {
        let mut blocks = 0;
        for part in &mut parts {
            part.first_block = blocks;
            blocks += part.len.div_ceil(BLOCK_LEN as u32);
        }
        let table = |parts: &[Part<'a>]| Self {
            parts: std::array::from_fn(|index| parts.get(index).copied().unwrap_or_default()),
            count: parts.len() as u32,
        };
        parts.chunks(PARTS).map(table).collect()
    }

    pub fn blocks(&self) -> usize {
        self.parts.iter().map(|part| (part.len as usize).div_ceil(BLOCK_LEN)).sum()
    }
}

/// Returns the next lease's buffer for each part that `is_present`.
pub(super) fn take_present<'a>(
    is_present: &[bool],
    mut leases: impl Iterator<Item = &'a Arc<Lease>>,
) -> Vec<Option<Buffer>> {
    is_present.iter().map(|&is_there| Some(is_there.then(|| leases.next())??.buffer())).collect()
}

pub(super) fn buffers_of(layout: &Layout, flat: &Lease) -> Vec<Buffer> {
    let flat = flat.buffer();
    layout.ranges.iter().map(|range| flat.part(range.start, range.len())).collect()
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

/// Returns the parts of `flat`, whose memory stays known for as long as the second result is kept.
pub(super) fn publish_weights(
    gpu: usize,
    layout: &Layout,
    flat: &Lease,
) -> (Vec<AnyTensor>, Arc<Known>) {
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
    let gradients = take_present(&present, &mut leases);
    let sum = match leases.next() {
        Some(sum) => scope.writable(sum.clone())?,
        None => {
            let sum = scope.output([layout.len].into(), DType::F32)?;
            sum.memory.fill(&scope.gpu.stream, 0)?;
            sum
        }
    };
    let targets = buffers_of(layout, &sum);
    let mut parts = Vec::new();
    for (gradient, target) in gradients.iter().zip(&targets) {
        parts.push(Part { target: target.pointer(), ..Part::new(gradient.as_ref(), target.len)? });
    }
    for table in &Table::of(parts) {
        scope.launch(Source::MultiTensor, "accumulate", table.blocks(), &[table, &weight])?;
    }
    Ok(sum.whole().0)
}

/// Queues the sum of squares of each tensor times `factor`, in a fixed order. `norms` has room for them.
pub(super) fn sum_squares(
    scope: &mut StreamScope,
    tensors: &[Option<Buffer>],
    factor: f32,
    norms: &Buffer,
) -> Result<()> {
    let parts = tensors.iter().map(Option::as_ref);
    let parts = parts.map(|tensor| Part::new(tensor, tensor.map_or(0, |tensor| tensor.len)));
    let tables = Table::of(parts.collect::<Result<_>>()?);
    let of_blocks = scope.allocate(tables.iter().map(Table::blocks).sum(), FloatDType::F32)?;
    let of_blocks = of_blocks.pointer();
    for (index, table) in tables.iter().enumerate() {
        let source = Source::MultiTensor;
        scope.launch(source, "square_blocks", table.blocks(), &[table, &of_blocks, &factor])?;
        let of_parts = norms.part(index * PARTS, table.count as usize);
        let sums = of_parts.pointer();
        scope.launch(source, "sum_parts", of_parts.len, &[table, &of_blocks, &sums])?;
    }
    Ok(())
}

/// Queues the squared norms of `f32` tensors on `device`, and their copy to the host.
pub(crate) fn squared_norms(tensors: Vec<AnyTensor>, device: &Device) -> Result<PendingCopy> {
    let mut scope = StreamScope::begin(device)?;
    let parts: Vec<_> = scope.borrow(tensors)?.iter().map(|lease| Some(lease.buffer())).collect();
    let norms = scope.allocate(parts.len(), FloatDType::F32)?;
    sum_squares(&mut scope, &parts, 1.0, &norms)?;
    scope.read(&[norms])
}
