//! A message's header, by which ranks that are out of step notice it.

use nilas_core::{Error, Result};

/// The most that an exchange may carry from all ranks together.
const MAX_BYTES: usize = 1 << 30;
/// Most messages fit, so that one round is enough.
const SLOT: usize = 256;

/// A message's length, then its purpose, cut or padded with spaces.
pub(super) type Header = [u8; 64];

pub(super) fn header(purpose: &str, len: usize) -> Header {
    let mut bytes = (len as u64).to_le_bytes().into_iter().chain(purpose.bytes());
    std::array::from_fn(|_| bytes.next().unwrap_or(b' '))
}

/// The length that the `peer`'s header announces, if it is of the same exchange as `own`.
pub(super) fn announced_len(
    own: &Header,
    theirs: &Header,
    peer: usize,
    ranks: usize,
) -> Result<usize> {
    let (len, purpose) = theirs.split_first_chunk().expect("a header starts with a length");
    let own = &own[8..];
    let [own_text, text] =
        [own, purpose].map(|text| String::from_utf8_lossy(text.trim_ascii_end()));
    match u64::from_le_bytes(*len) as usize {
        _ if own != purpose => Err(Error::failed(format!(
            "the ranks are out of step: this one exchanges {own_text}, and rank {peer} {text}"
        ))),
        len if len > MAX_BYTES / ranks => Err(Error::failed(format!(
            "rank {peer} sends {len} bytes of {text}, above the limit of {} for each of {ranks} ranks",
            MAX_BYTES / ranks
        ))),
        len => Ok(len),
    }
}

/// Exchanges messages of any lengths through `gather`, which joins equally long ones of all ranks.
pub(super) fn exchange(
    purpose: &str,
    message: &[u8],
    mut gather: impl FnMut(&[u8]) -> Result<Vec<u8>>,
) -> Result<Vec<Vec<u8>>> {
    let own = header(purpose, message.len());
    let room = SLOT - size_of::<Header>();
    let padded = |start: &[u8], len| {
        let mut bytes = [start, message].concat();
        bytes.resize(len, 0);
        bytes
    };
    let slots = gather(&padded(&own, SLOT))?;
    let slots: Vec<(&Header, _)> =
        slots.chunks(SLOT).filter_map(<[u8]>::split_first_chunk).collect();
    let lens = slots
        .iter()
        .enumerate()
        .map(|(peer, (theirs, _))| announced_len(&own, theirs, peer, slots.len()));
    let lens = lens.collect::<Result<Vec<_>>>()?;
    let longest = lens.iter().copied().max().unwrap_or(0);
    if longest <= room {
        return Ok(slots.iter().zip(lens).map(|((_, body), len)| body[..len].to_vec()).collect());
    }
    Ok(gather(&padded(&[], longest))?
        .chunks(longest)
        .zip(lens)
        .map(|(body, len)| body[..len].to_vec())
        .collect())
}
