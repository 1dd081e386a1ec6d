//! Copies, gradient accumulation and AdamW, many parameters to a launch.

use std::sync::Arc;

use burn::tensor::{DType, Device, FloatDType, Tensor};

use super::Stretch;
use super::bridge::Lease;
use super::buffer::Buffer;
use super::ffi::Address;
use super::ffi::driver::{self, Argument};
use super::kernel::Source;
use super::stretch::check_len;
use crate::AnyTensor;
use crate::device::{AdamWRates, AdamWStep, AdamWUpdate, Layout, Moments, Readback};
use crate::error::Result;

/// As many as fit a kernel's 4 KiB of parameters.
const PARTS: usize = 64;
const BLOCK_LEN: usize = 4096;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Part {
    values: Address,
    offset: u64,
    len: u32,
    first_block: u32,
    active: u32,
    rates: AdamWRates,
}

#[repr(C)]
struct Table {
    parts: [Part; PARTS],
    count: u32,
}

impl Argument for Table {}

impl Table {
    fn blocks(&self) -> usize {
        self.parts.iter().map(|part| (part.len as usize).div_ceil(BLOCK_LEN)).sum()
    }
}

fn tables(
    layout: &Layout,
    parts: impl Iterator<Item = (Address, Option<AdamWRates>)>,
) -> Result<Vec<Table>> {
    let (mut all, mut blocks) = (Vec::new(), 0);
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
    let table = |parts: &[Part]| Table {
        parts: std::array::from_fn(|index| parts.get(index).copied().unwrap_or_default()),
        count: parts.len() as u32,
    };
    Ok(all.chunks(PARTS).map(table).collect())
}

const COPIES: usize = 120;
const COPY_BYTES: usize = 32768;

/// Each copy's source, target, bytes and first block.
#[repr(C)]
struct Copies([[u64; 4]; COPIES]);

impl Argument for Copies {}

impl Stretch {
    /// Copies each buffer to its address.
    pub(super) fn copy_all<'a>(
        &mut self,
        copies: impl Iterator<Item = (&'a Buffer, Address)>,
    ) -> Result<()> {
        for copies in copies.collect::<Vec<_>>().chunks(COPIES) {
            let (mut table, mut blocks) = (Copies([[0; 4]; COPIES]), 0);
            for (entry, (from, to)) in table.0.iter_mut().zip(copies) {
                *entry = [from.address, *to, from.bytes() as u64, blocks as u64];
                blocks += from.bytes().div_ceil(COPY_BYTES);
            }
            self.launch(Source::Update, "copy_all", blocks, &[&table, &(copies.len() as u32)])?;
        }
        Ok(())
    }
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
    let mut stretch = Stretch::begin(device)?;
    let present: Vec<_> = parts.iter().map(Option::is_some).collect();
    let mut leases = stretch
        .borrow(parts.into_iter().flatten().chain(sum.map(Into::into)).collect())?
        .into_iter();
    let address =
        |present: bool| present.then(|| leases.next()).flatten().map_or(0, |lease| lease.address);
    let tables = tables(layout, present.into_iter().map(address).map(|address| (address, None)))?;
    let sum = match leases.next() {
        Some(sum) => stretch.writable(sum)?,
        None => {
            let sum = stretch.output([layout.len].into(), DType::F32)?;
            driver::fill(&stretch.gpu.stream, sum.address, 0, layout.len * size_of::<f32>())?;
            sum
        }
    };
    for table in &tables {
        stretch.launch(
            Source::Update,
            "accumulate",
            table.blocks(),
            &[table, &sum.address, &weight],
        )?;
    }
    Ok(sum.whole().0)
}

pub(crate) fn adamw(
    layout: &Layout,
    weights: Vec<AnyTensor>,
    gradient: Tensor<1>,
    moments: Moments,
    step: &AdamWStep,
) -> Result<AdamWUpdate> {
    let mut stretch = Stretch::begin(&gradient.device())?;
    let (count, flats) =
        (weights.len(), [gradient, moments.first, moments.second].map(AnyTensor::from));
    let leases: Vec<Arc<Lease>> = stretch.borrow(weights.into_iter().chain(flats).collect())?;
    let gradient = leases[count].address;
    let first = stretch.writable(leases[count + 1].clone())?;
    let second = stretch.writable(leases[count + 2].clone())?;
    // The old weights may have other owners, and writing beside them moves no more bytes.
    let of_shard = layout.part(step.shard.clone());
    let updated = stretch.output([of_shard.len].into(), DType::F32)?;
    let rates = step.rates[step.shard.clone()].iter().copied();
    let own_tables = tables(&of_shard, leases.iter().map(|lease| lease.address).zip(rates))?;
    let (tables, count) = (tables(layout, std::iter::repeat((0, None)))?, step.rates.len());

    let of_blocks = stretch.allocate(tables.iter().map(Table::blocks).sum(), FloatDType::F32)?;
    let norms = stretch.allocate(count + 1, FloatDType::F32)?;
    let mut launch = |name, blocks, arguments: &[&dyn Argument]| {
        stretch.launch(Source::Update, name, blocks, arguments)
    };
    for (index, table) in tables.iter().enumerate() {
        launch(
            "square_blocks",
            table.blocks(),
            &[table, &gradient, &of_blocks.address, &step.unscale],
        )?;
        launch(
            "sum_parts",
            table.count as usize,
            &[table, &of_blocks.address, &norms.address_of(index * PARTS)],
        )?;
    }
    launch("sum_total", 1, &[&norms.address, &(count as u32)])?;
    let total = norms.address_of(count);
    let gradient = gradient + (layout.start_of(step.shard.start) * size_of::<f32>()) as Address;
    for table in &own_tables {
        let (weights, first, second) = (&updated.address, &first.address, &second.address);
        launch(
            "adamw",
            table.blocks(),
            &[
                table,
                &gradient,
                weights,
                first,
                second,
                &total,
                &step.unscale,
                &step.max_norm,
                &step.max_value,
            ],
        )?;
    }
    Ok(AdamWUpdate {
        squared_norms: Readback::pending(stretch.read(&[norms])?),
        weights: parts_of(&of_shard, &updated),
        moments: Moments { first: first.whole().0, second: second.whole().0 },
    })
}
