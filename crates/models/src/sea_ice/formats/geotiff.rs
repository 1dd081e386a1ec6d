//! GeoTIFF with one band.

use std::io::{Cursor, Read, Seek};
use std::path::Path;

use nilas_core::{Error, Result, ensure};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::{ByteOrder, Tag, Type};

use super::geotiff_tags::{Meaning, geometry, meaning};
use super::netcdf_variable::quantity_of;
use super::{Header, Quantity, Request, ZERO_FILL, check_grid, fraction};
use crate::sea_ice::geometry::Geometry;

const GREY: u16 = 1;
const FLOAT: u32 = 3;

pub enum GeoTiff {
    /// Concentration × 1000 in 16 bits, with flags above, and no tag that says so.
    SeaIceIndex,
    Tagged(Meaning),
}

fn decoder<R: Read + Seek>(bytes: R) -> Result<Decoder<R>> {
    Decoder::new(bytes)
        .map_err(|cause| Error::invalid(format!("it is damaged or no TIFF file ({cause})")))
}

impl GeoTiff {
    pub fn open(path: &Path, request: &Request) -> Result<(Header, Self)> {
        let mut tiff = decoder(std::io::BufReader::new(std::fs::File::open(path)?))?;
        let bits = tiff.get_tag_u32_vec(Tag::BitsPerSample).unwrap_or_default();
        ensure!(
            matches!(bits[..], [8 | 16 | 32 | 64]),
            "its samples have {bits:?} bits, and a field has one band of 8, 16, 32 or 64"
        );
        let (columns, rows) = tiff.dimensions().map_err(Error::invalid)?;
        let grid = [rows as usize, columns as usize];
        check_grid(grid)?;
        let meaning = meaning(&mut tiff)?;
        let is_float = tiff.get_tag_u32(Tag::SampleFormat).is_ok_and(|format| format == FLOAT);
        let is_wide_integer = bits[0] >= 16 && !is_float;
        let has_scale = meaning.scale.is_some_and(|scale| scale != 1.0);
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let has_its_looks = Geometry::nsidc(grid).is_some() && tiff.get_tag(Tag::ColorMap).is_ok();
        let is_index = !has_scale && (name.contains("_concentration_v") || has_its_looks);
        let mut header = Header::plain(grid, Quantity::Concentration(Some(1.0)));
        header.geometry = geometry(&mut tiff, grid);
        let is_assumed_index =
            request.is_first_release && !has_scale && request.options.full_cover.is_none();
        if bits == [16] && (is_index || is_assumed_index) {
            return Ok((header, Self::SeaIceIndex));
        }
        header.quantity = match quantity_of("", &meaning.units, false) {
            Quantity::Unknown if is_wide_integer && !has_scale && meaning.units.is_empty() => {
                Quantity::Unscaled
            }
            quantity => quantity,
        };
        header.units = meaning.units.clone();
        Ok((header, Self::Tagged(meaning)))
    }

    pub fn read(&self, path: &Path, cells: &mut [f32]) -> Result<()> {
        match self {
            Self::SeaIceIndex => {
                read(path, cells, |stored| fraction(stored as i32, 1000, Some(2510)))
            }
            // A float's no-data value is written with fewer digits than it has.
            Self::Tagged(Meaning { scale, offset, no_data, .. }) => read(path, cells, |stored| {
                let value = (stored * scale.unwrap_or(1.0) + offset.unwrap_or(0.0)) as f32;
                match no_data
                    .is_some_and(|no_data| (stored - no_data).abs() <= 1e-7 * no_data.abs())
                {
                    true if value == 0.0 => ZERO_FILL,
                    true => f32::NAN,
                    false => value,
                }
            }),
        }
    }
}

fn read(path: &Path, cells: &mut [f32], unpack: impl Fn(f64) -> f32) -> Result<()> {
    fn widen(stored: Vec<impl Into<f64>>) -> Vec<f64> {
        stored.into_iter().map(Into::into).collect()
    }
    let damaged = |cause| Error::invalid(format!("it is damaged ({cause})"));
    let mut bytes = std::fs::read(path)?;
    let mut tiff = decoder(Cursor::new(&bytes))?;
    let (columns, rows) = tiff.dimensions().map_err(damaged)?;
    let (width, height) = tiff.chunk_dimensions();
    let [columns, rows, width, height] =
        [columns, rows, width, height.min(rows)].map(|len| len as usize);
    check_grid([height, width])?;
    ensure!(rows * columns == cells.len(), "its grid has changed");

    // The decoder refuses these files' colour table. Called grey, they give their numbers.
    set_tag(&mut bytes, Tag::PhotometricInterpretation, GREY)?;
    // Its LZW can fail when it reads row by row, as it does for a tile that overhangs the grid.
    let across = columns.div_ceil(width);
    set_tag(&mut bytes, Tag::ImageWidth, (across * width) as u16)?;

    let mut tiff = decoder(Cursor::new(bytes))?;
    for chunk in 0..across * rows.div_ceil(height) {
        let stored = match tiff.read_chunk(chunk as u32).map_err(damaged)? {
            DecodingResult::U8(stored) => widen(stored),
            DecodingResult::I8(stored) => widen(stored),
            DecodingResult::U16(stored) => widen(stored),
            DecodingResult::I16(stored) => widen(stored),
            DecodingResult::U32(stored) => widen(stored),
            DecodingResult::I32(stored) => widen(stored),
            DecodingResult::F32(stored) => widen(stored),
            DecodingResult::F64(stored) => stored,
            _ => return Err(Error::invalid("its samples are 64-bit integers or 16-bit floats")),
        };
        let top = chunk / across * height;
        let left = chunk % across * width;
        for (row, stored) in cells.chunks_mut(columns).skip(top).zip(stored.chunks(width)) {
            row[left..].iter_mut().zip(stored).for_each(|(cell, &stored)| *cell = unpack(stored));
        }
    }
    Ok(())
}

fn set_tag(bytes: &mut [u8], tag: Tag, value: u16) -> Result<()> {
    let mut tiff = decoder(Cursor::new(&*bytes))?;
    let start = tiff.ifd_pointer().map_or(0, |pointer| pointer.0 as usize);
    let is_little = tiff.byte_order() == ByteOrder::LittleEndian;
    let word = |value: u16| if is_little { value.to_le_bytes() } else { value.to_be_bytes() };
    // The bytes before the first entry, in an entry, and before an entry's value: in BigTIFF, or the classic form.
    let (skip, pitch, place) = if bytes[2..4] == word(43) { (8, 20, 12) } else { (2, 12, 8) };
    let mut entries =
        bytes.get_mut(start.saturating_add(skip)..).unwrap_or_default().chunks_exact_mut(pitch);
    if let Some(entry) = entries.find(|entry| entry[..2] == word(tag.to_u16())) {
        entry[2..4].copy_from_slice(&word(Type::SHORT.to_u16()));
        entry[place..][..2].copy_from_slice(&word(value));
    }
    Ok(())
}
