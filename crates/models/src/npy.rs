//! `.npy` files, read and written a part at a time.
//!
//! The reader is ours because loaders wait for it. On one core of a Xeon, it opens a cached file of
//! 448 × 304 `f32` values in 10 µs and reads it in 43 µs, where `npyz` takes 31 and 1,112 µs.
//!
//! ```
//! use nilas_models::npy;
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("rows.npy");
//! npy::write(&path, &[2, 3], |file| file.put(3, &[4.0, 5.0, 6.0]))?;
//! let (file, mut row) = (npy::Reader::open(&path)?, [0.0; 3]);
//! file.read(1, 1, &mut row)?;
//! assert_eq!((file.shape(), row), (&[2, 3][..], [4.0, 5.0, 6.0]));
//! # Ok::<(), nilas_core::Error>(())
//! ```

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nilas_core::{Error, Result, ensure};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";
/// numpy's own limit.
const MAX_HEADER: usize = 10_000;
/// The most bytes that are read at once to pick values out of.
const WINDOW: usize = 1 << 22;

type Decode = fn([u8; 8]) -> f32;

/// An array of numbers in any of numpy's byte orders and layouts, whose values are read as `f32`.
#[derive(Debug)]
pub struct Reader {
    file: File,
    path: PathBuf,
    shape: Vec<usize>,
    by_columns: bool,
    start: u64,
    /// Of an element.
    size: usize,
    is_big_endian: bool,
    /// Whether its bytes are this machine's `f32`.
    is_native: bool,
    decode: Decode,
}

/// The text after a key of the header's dictionary, up to `end`.
fn entry<'a>(header: &'a str, key: &str, end: &[char]) -> Result<&'a str> {
    let value =
        header.split_once(key).and_then(|(_, rest)| rest.split_once(':')?.1.split(end).next());
    value.map(str::trim).ok_or_else(|| Error::invalid(format!("its header has no {key}")))
}

fn decoder(kind: &str) -> Option<(usize, Decode)> {
    macro_rules! as_f32 {
        ($type:ty) => {
            (size_of::<$type>(), |bytes| {
                <$type>::from_le_bytes(std::array::from_fn(|index| bytes[index])) as f32
            })
        };
    }
    Some(match kind {
        "f2" => (2, |bytes| half::f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()),
        "f4" => as_f32!(f32),
        "f8" => as_f32!(f64),
        "u1" | "b1" => as_f32!(u8),
        "u2" => as_f32!(u16),
        "u4" => as_f32!(u32),
        "u8" => as_f32!(u64),
        "i1" => as_f32!(i8),
        "i2" => as_f32!(i16),
        "i4" => as_f32!(i32),
        "i8" => as_f32!(i64),
        _ => return None,
    })
}

impl Reader {
    /// Reads the header, and checks that the file is as long as that says.
    pub fn open(path: &Path) -> Result<Self> {
        Self::from_file(File::open(path), path).map_err(|cause| Error::reading(path, cause))
    }

    pub(crate) fn from_file(file: std::io::Result<File>, path: &Path) -> Result<Self> {
        let file = file?;
        let mut first = [0; 12];
        ensure!(
            file.read_exact_at(&mut first, 0).is_ok() && first.starts_with(MAGIC),
            "it is no .npy file"
        );
        let (skip, len) = match first[6] {
            1 => (10, u16::from_le_bytes([first[8], first[9]]).into()),
            2 | 3 => (12, u32::from_le_bytes([first[8], first[9], first[10], first[11]]) as usize),
            version => {
                return Err(Error::invalid(format!("its .npy version {version} is unknown")));
            }
        };
        ensure!(len <= MAX_HEADER, "its header of {len} bytes is above the limit of {MAX_HEADER}");
        let mut header = vec![0; len];
        ensure!(
            file.read_exact_at(&mut header, skip).is_ok(),
            "it is truncated, inside its header"
        );
        let header = String::from_utf8_lossy(&header);

        let descr = entry(&header, "descr", &[',', '}'])?.trim_matches(['\'', '"']);
        let kind = descr.trim_start_matches(['<', '>', '|', '=']);
        let (size, decode) = decoder(kind).ok_or_else(|| {
            Error::invalid(format!("it holds {descr}, not plain numbers such as float32"))
        })?;
        let listed = entry(&header, "shape", &[')'])?.trim_start_matches('(');
        // Python 2 wrote an L after each length.
        let lens = listed
            .split(',')
            .map(|len| len.trim().trim_end_matches('L'))
            .filter(|len| !len.is_empty());
        let shape = lens.map(str::parse).collect::<std::result::Result<Vec<usize>, _>>();
        let shape =
            shape.map_err(|_| Error::invalid(format!("its shape ({listed}) can't be read")))?;
        ensure!(!shape.contains(&0), "it is empty: its shape is {shape:?}");
        let start = skip + len as u64;
        let is_big_endian = descr.starts_with('>');
        let bytes = shape.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len));
        let found = file.metadata()?.len();
        ensure!(
            bytes.is_some_and(|bytes| bytes as u64 <= found.saturating_sub(start)),
            "it is truncated: it has {found} bytes, and its shape is {shape:?}"
        );
        let by_columns = entry(&header, "fortran_order", &[',', '}'])? == "True";
        let is_native = kind == "f4" && !by_columns && is_big_endian == cfg!(target_endian = "big");
        Ok(Self {
            file,
            path: path.to_owned(),
            shape,
            by_columns,
            start,
            size,
            is_big_endian,
            is_native,
            decode,
        })
    }

    /// The length of each axis. None is 0.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn is_native(&self) -> bool {
        self.is_native
    }

    /// Fills `values` with the `index`-th block of the last `axes` axes, in row-major order.
    pub fn read(&self, index: usize, axes: usize, values: &mut [f32]) -> Result<()> {
        self.read_block(index, axes, values).map_err(|cause| Error::reading(&self.path, cause))
    }

    pub(crate) fn read_block(&self, index: usize, axes: usize, values: &mut [f32]) -> Result<()> {
        let (outer, inner) = self.shape.split_at(self.shape.len().saturating_sub(axes));
        let blocks: usize = outer.iter().product();
        let len: usize = inner.iter().product();
        ensure!(
            index < blocks && len == values.len(),
            "its shape {:?} has no block {index} of {} values",
            self.shape,
            values.len()
        );
        let at = |element: usize| self.start + (element * self.size) as u64;
        if self.is_native {
            return Ok(self
                .file
                .read_exact_at(bytemuck::cast_slice_mut(values), at(index * len))?);
        }
        let (first, stride) = if self.by_columns {
            (transposed(index, outer.iter().rev(), blocks), blocks)
        } else {
            (index * len, 1)
        };
        let pitch = stride * self.size;
        let mut bytes = Vec::new();
        let each = (WINDOW / pitch).max(1);
        for done in (0..len).step_by(each) {
            bytes.resize((each.min(len - done) - 1) * pitch + self.size, 0);
            self.file.read_exact_at(&mut bytes, at(first + done * stride))?;
            for (element, stored) in (done..).zip(bytes.chunks(pitch)) {
                let mut word = [0; 8];
                word[..self.size].copy_from_slice(&stored[..self.size]);
                if self.is_big_endian {
                    word[..self.size].reverse();
                }
                let place =
                    if self.by_columns { transposed(element, inner.iter(), len) } else { element };
                values[place] = (self.decode)(word);
            }
        }
        Ok(())
    }
}

/// The place of an element among `count` once the order of the axes, given from the fastest, is reversed.
fn transposed<'a>(
    mut place: usize,
    lens: impl Iterator<Item = &'a usize>,
    mut count: usize,
) -> usize {
    lens.map(|len| {
        let along = place % len;
        place /= len;
        count /= len;
        along * count
    })
    .sum()
}

/// A file of `f32` that is being filled.
#[derive(Debug)]
pub struct Writer {
    file: File,
    start: u64,
    len: usize,
}

impl Writer {
    /// Stores `values` from the element of this number on, in row-major order.
    pub fn put(&mut self, first: usize, values: &[f32]) -> Result<()> {
        ensure!(
            first.saturating_add(values.len()) <= self.len,
            "{} values from {first} don't fit among {}",
            values.len(),
            self.len
        );
        let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Ok(self.file.write_all_at(&bytes, self.start + 4 * first as u64)?)
    }
}

/// Makes a file of zeros and has `fill` store its values. It appears whole, or not at all.
pub fn write(
    path: &Path,
    shape: &[usize],
    fill: impl FnOnce(&mut Writer) -> Result<()>,
) -> Result<()> {
    let len = shape
        .iter()
        .try_fold(1usize, |count, &len| count.checked_mul(len))
        .filter(|&len| len < 1 << 60 && shape.len() <= 64);
    let len =
        len.ok_or_else(|| Error::writing(path, format!("the shape {shape:?} is too large")))?;
    let lens: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({lens}), }}");
    let start = (header.len() + 11).next_multiple_of(64);
    let header = format!("{header:width$}\n", width = start - 11);
    let mut failure = None;
    let published = nilas_core::files::publish(path, |draft| {
        let file = File::create(draft)?;
        file.write_all_at(
            &[MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat(),
            0,
        )?;
        file.set_len((start + 4 * len) as u64)?;
        failure = fill(&mut Writer { file, start: start as u64, len }).err();
        failure.as_ref().map_or(Ok(()), |_| Err(std::io::ErrorKind::Other.into()))
    });
    failure.map_or(published, Err)
}
