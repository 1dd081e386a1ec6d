//! The Sea Ice Index's GeoTIFF: concentration × 1000 in 16 bits, with flags above.

use std::io::{Cursor, Read, Seek};
use std::path::Path;

use nilas_core::{Error, Result, ensure};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::{ByteOrder, Tag};

use super::{Header, Quantity, fraction};

const PALETTE: u16 = 3;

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
    let mut bytes = std::fs::read(path)?;
    ignore_palette(&mut bytes)?;
    let stored: Vec<i32> = match decoder(Cursor::new(bytes))?
        .read_image()
        .map_err(|cause| Error::invalid(format!("it is damaged ({cause})")))?
    {
        DecodingResult::U16(stored) => stored.into_iter().map(i32::from).collect(),
        DecodingResult::I16(stored) => stored.into_iter().map(i32::from).collect(),
        _ => Vec::new(),
    };
    ensure!(stored.len() == cells.len(), "it doesn't hold one whole number for each cell");
    cells.iter_mut().zip(stored).for_each(|(cell, stored)| *cell = fraction(stored, 1000));
    Ok(())
}

/// These files come with a colour table, which the decoder refuses. Called grey, they give their numbers.
fn ignore_palette(bytes: &mut [u8]) -> Result<()> {
    let mut tiff = decoder(Cursor::new(&*bytes))?;
    let start = tiff.ifd_pointer().map_or(0, |pointer| pointer.0 as usize);
    let is_little = tiff.byte_order() == ByteOrder::LittleEndian;
    let word = |value: u16| if is_little { value.to_le_bytes() } else { value.to_be_bytes() };
    // The bytes before the first entry, in an entry, and before an entry's value: in BigTIFF, or the classic form.
    let (skip, pitch, value) = if bytes[2..4] == word(43) { (8, 20, 12) } else { (2, 12, 8) };
    let mut entries =
        bytes.get_mut(start.saturating_add(skip)..).unwrap_or_default().chunks_exact_mut(pitch);
    if let Some(entry) =
        entries.find(|entry| entry[..2] == word(Tag::PhotometricInterpretation.to_u16()))
        && entry[value..][..2] == word(PALETTE)
    {
        entry[value..][..2].copy_from_slice(&word(1));
    }
    Ok(())
}
