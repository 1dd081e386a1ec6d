//! The compression of Zarr's chunks. Blosc's own library is C, so its framing is read here.

use std::io::Read;

use nilas_core::{Error, Result, ensure};

const HEADER: usize = 16;
const BYTES_SHUFFLED: u8 = 1;
const STORED: u8 = 2;
const BITS_SHUFFLED: u8 = 4;
const NOT_SPLIT: u8 = 16;

fn damaged() -> Error {
    Error::invalid("it is damaged")
}

/// `bytes`, which the named codec has compressed from exactly `len`.
pub fn decompress(codec: &str, bytes: &[u8], len: usize) -> Result<Vec<u8>> {
    let read = |reader: &mut dyn Read| {
        let mut all = Vec::new();
        reader.take(len as u64 + 1).read_to_end(&mut all).map(|_| all).map_err(|_| damaged())
    };
    let all = match codec {
        "" => bytes.to_vec(),
        "zlib" => read(&mut flate2::read::ZlibDecoder::new(bytes))?,
        "gzip" => read(&mut flate2::read::GzDecoder::new(bytes))?,
        "zstd" => {
            read(&mut ruzstd::decoding::StreamingDecoder::new(bytes).map_err(|_| damaged())?)?
        }
        "lz4 block" => lz4_flex::block::decompress(bytes, len).map_err(|_| damaged())?,
        "blosc" => blosc(bytes, len)?,
        other => return Err(unsupported(other)),
    };
    if all.len() == len { Ok(all) } else { Err(damaged()) }
}

pub fn unsupported(what: &str) -> Error {
    Error::invalid(format!(
        "it uses {what}, which isn't read; convert it with xarray's open_zarr(…).to_netcdf(…)"
    ))
}

fn blosc(bytes: &[u8], len: usize) -> Result<Vec<u8>> {
    let part = |start: usize, len: usize| {
        bytes.get(start..).and_then(|rest| rest.get(..len)).ok_or_else(damaged)
    };
    let number = |start| {
        part(start, 4).map(|word| u32::from_le_bytes([word[0], word[1], word[2], word[3]]) as usize)
    };
    let (flags, size, block_len) = (part(2, 1)?[0], usize::from(part(3, 1)?[0]), number(8)?);
    ensure!(number(4)? == len && size > 0 && block_len > 0, "it is damaged");
    if flags & STORED != 0 {
        return Ok(part(HEADER, len)?.to_vec());
    }
    let codec = ["blosclz", "lz4 block", "snappy", "zlib", "zstd"]
        .get(usize::from(flags >> 5))
        .ok_or_else(damaged)?;
    let mut all = Vec::with_capacity(len);
    for index in 0..len.div_ceil(block_len) {
        let own_len = block_len.min(len - all.len());
        // A whole block may be compressed as a stream for each byte of its numbers.
        let is_split =
            flags & NOT_SPLIT == 0 && own_len == block_len && size <= 16 && block_len / size >= 128;
        let streams = if is_split { size } else { 1 };
        let (mut start, mut block) = (number(HEADER + 4 * index)?, Vec::with_capacity(own_len));
        for _ in 0..streams {
            let stream = part(start + 4, number(start)?)?;
            let codec = if stream.len() == own_len / streams { "" } else { codec };
            block.extend(decompress(codec, stream, own_len / streams)?);
            start += 4 + stream.len();
        }
        ensure!(block.len() == own_len, "it is damaged");
        all.extend(unshuffle(block, size, flags));
    }
    Ok(all)
}

/// Shuffling has put like bytes, or like bits, of the numbers together.
fn unshuffle(block: Vec<u8>, size: usize, flags: u8) -> Vec<u8> {
    let count = block.len() / size;
    let mut plain = block.clone();
    for (place, byte) in plain[..count * size].iter_mut().enumerate() {
        let (number, part) = (place / size, place % size);
        if flags & BYTES_SHUFFLED != 0 {
            *byte = block[part * count + number];
        } else if flags & BITS_SHUFFLED != 0 && count.is_multiple_of(8) {
            let bit = |bit: usize| {
                (block[((8 * part + bit) * count + number) / 8] >> (number % 8) & 1) << bit
            };
            *byte = (0..8).map(bit).sum();
        }
    }
    plain
}
