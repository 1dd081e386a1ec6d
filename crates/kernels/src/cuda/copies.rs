//! Many copies on the device in one launch.

use super::ffi::launch::Argument;
use super::ffi::memory::{DeviceSlice, Pointer};
use super::scope::StreamScope;
use crate::base::error::Result;
use crate::sources::Source;

const COPIES: usize = 120;
const COPY_BYTES: usize = 32768;

#[derive(Clone, Copy, Default)]
#[repr(C)] // `multi_tensor.cu` declares the same fields.
struct Entry<'a> {
    from: Pointer<'a>,
    to: Pointer<'a>,
    bytes: u64,
    first_block: u64,
}

#[repr(C)]
struct Copies<'a>([Entry<'a>; COPIES]);

impl Argument for Copies<'_> {}

impl StreamScope {
    /// Copies the first slice of each pair to the second.
    pub(super) fn copy_all<'a>(
        &mut self,
        copies: impl Iterator<Item = (&'a DeviceSlice, &'a DeviceSlice)>,
    ) -> Result<()> {
        for copies in copies.collect::<Vec<_>>().chunks(COPIES) {
            let mut table = Copies([Entry::default(); COPIES]);
            let mut blocks = 0;
            for (entry, (from, to)) in table.0.iter_mut().zip(copies) {
                assert_eq!(from.bytes(), to.bytes());
                *entry = Entry {
                    from: from.pointer(),
                    to: to.pointer(),
                    bytes: from.bytes() as u64,
                    first_block: blocks as u64,
                };
                blocks += from.bytes().div_ceil(COPY_BYTES);
            }
            let count = copies.len() as u32;
            self.launch(Source::MultiTensor, "copy_all", blocks, &[&table, &count])?;
        }
        Ok(())
    }
}
