//! The Sea Ice Index's GeoTIFF: concentration × 1000 in 16 bits, with flags above.

use std::io::{Cursor, Read, Seek};
use std::path::Path;

use nilas_core::{Error, Result, ensure};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::{ByteOrder, Tag, Type};

use super::{Header, Quantity, check_grid, fraction};

const GREY: u16 = 1;

fn decoder<R: Read + Seek>(bytes: R) -> Result<Decoder<R>> {
    Decoder::new(bytes)
        .map_err(|cause| Error::invalid(format!("it is damaged or no TIFF file ({cause})")))
}

pub fn header(path: &Path) -> Result<Header> {
    let mut tiff = decoder(std::io::BufReader::new(std::fs::File::open(path)?))?;
    let bits = tiff.get_tag_u32_vec(Tag::BitsPerSample).unwrap_or_default();
    ensure!(
        bits == [16],
        "its samples have {bits:?} bits, and the Sea Ice Index's concentration has one of 16"
    );
    let (columns, rows) = tiff.dimensions().map_err(Error::invalid)?;
    Ok(Header::plain([rows as usize, columns as usize], Quantity::Concentration(Some(1.0))))
}

pub fn read(path: &Path, cells: &mut [f32]) -> Result<()> {
    let damaged = |cause| Error::invalid(format!("it is damaged ({cause})"));
    let mut bytes = std::fs::read(path)?;
    let mut tiff = decoder(Cursor::new(&bytes))?;
    let (columns, rows) = tiff.dimensions().map_err(damaged)?;
    let (width, height) = tiff.chunk_dimensions();
    let [columns, rows, width, height] =
        [columns, rows, width, height.min(rows)].map(|len| len as usize);
    check_grid([height, width])?;
    ensure!(rows * columns == cells.len(), "it doesn't hold one whole number for each cell");

    // The decoder refuses these files' colour table. Called grey, they give their numbers.
    set_tag(&mut bytes, Tag::PhotometricInterpretation, GREY)?;
    // Its LZW can fail when it reads row by row, as it does for a tile that overhangs the grid.
    let across = columns.div_ceil(width);
    set_tag(&mut bytes, Tag::ImageWidth, (across * width) as u16)?;

    let mut tiff = decoder(Cursor::new(bytes))?;
    for chunk in 0..across * rows.div_ceil(height) {
        let stored: Vec<i32> = match tiff.read_chunk(chunk as u32).map_err(damaged)? {
            DecodingResult::U16(stored) => stored.into_iter().map(i32::from).collect(),
            DecodingResult::I16(stored) => stored.into_iter().map(i32::from).collect(),
            _ => return Err(Error::invalid("it doesn't hold one whole number for each cell")),
        };
        let top = chunk / across * height;
        let left = chunk % across * width;
        for (row, stored) in cells.chunks_mut(columns).skip(top).zip(stored.chunks(width)) {
            row[left..]
                .iter_mut()
                .zip(stored)
                .for_each(|(cell, &stored)| *cell = fraction(stored, 1000));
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
