//! Works out which records are left of an epoch that an earlier release began.
//!
//! That release laid the files end to end, cut them into parts of equal size, and read each part in
//! shuffled windows. Its checkpoints have a bookmark for each part, whose `place` is the file and
//! the offset at which the current window starts, how many of that window's records are used up,
//! and how many tokens of the next one are. A run keeps those bookmarks until the epoch ends.

use std::collections::BTreeMap;
use std::ops::Range;

use nilas_core::internal::{Bookmark, warn};
use nilas_core::{Seed, Share};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::index::Index;
use super::order::Shuffling;

/// The records in a window that wasn't shuffled.
const PLAIN_WINDOW: usize = 64;

/// What an epoch has yet to use.
pub(super) struct Remainder {
    /// Ascending ranges of records, each within one file.
    pub records: Vec<Range<u64>>,
    /// For some of those records, the tokens at their start that have been used.
    pub used_tokens: BTreeMap<u64, u64>,
    /// The number of the first batch that is made of them.
    pub first_number: usize,
    /// This keeps `first_number` for a later resume within the same epoch.
    pub bookmark: Option<Bookmark>,
}

impl Remainder {
    pub fn all(index: &Index) -> Self {
        let (records, used_tokens) = (index.blocks(), BTreeMap::new());
        Self { records, used_tokens, first_number: 0, bookmark: None }
    }

    /// What the bookmarks of `share` leave. `identity` and `settings` are the loader's.
    pub fn after_bookmarks(
        index: &Index,
        how: Shuffling,
        share: &Share,
        identity: &str,
        settings: &Value,
    ) -> Self {
        let mut files: Vec<_> = (0..index.files.len()).collect();
        if how.buffer > 0 {
            share.seed.derive("shards", 0).rng().shuffle(&mut files);
        }
        let places = places_by_key(how.parts, share, identity, settings)
            .or_else(|| places_by_position(how.parts, &share.bookmarks, &files));
        let Some(places) = places else {
            warn(
                "the checkpoint's place in the stream doesn't fit this data, so the rest of this \
                 epoch may repeat some records and leave out others",
            );
            return Self::all(index);
        };

        let mut used_tokens = BTreeMap::new();
        let mut records = Vec::new();
        for (part, place) in places.into_iter().enumerate() {
            let ranges = records_of_part(index, &files, part, how.parts);
            records.extend(match place {
                Some(place) => after_place(index, ranges, place, how, share.seed, &mut used_tokens),
                None => ranges,
            });
        }
        records.sort_by_key(|range| range.start);

        let key = share.seed.derive("the first batch after the bookmarks", 0).0;
        let earlier = share.bookmarks.iter().find(|bookmark| bookmark.key == key);
        let first_number = match earlier.map(|bookmark| &bookmark.place[..]) {
            Some(&[number]) => (number as usize).min(share.resumed_at),
            _ => share.resumed_at,
        };
        let bookmark = Some(Bookmark { key, batches: 0, place: vec![first_number as u64] });
        Self { records, used_tokens, first_number, bookmark }
    }
}

type Place = [u64; 4];

fn place_of(bookmark: &Bookmark) -> Option<Place> {
    bookmark.place[..].try_into().ok()
}

/// Each part's place, if it has one. Returns `None` if no bookmark has a key of this stream's.
fn places_by_key(
    parts: usize,
    share: &Share,
    identity: &str,
    settings: &Value,
) -> Option<Vec<Option<Place>>> {
    let epoch = share.seed.rng().below(usize::MAX);
    // The keys hashed JSON text, whose order depended on a feature of `serde_json`.
    let orders = [
        ["batch_size", "drop_last", "packed", "parts", "shuffle"],
        ["batch_size", "shuffle", "parts", "drop_last", "packed"],
    ];
    let texts = orders.map(|names| {
        let fields = names.map(|name| format!("\"{name}\":{}", settings[name])).join(",");
        format!("[{epoch},{},\"{identity}\",{{{fields}}}]", share.in_order)
    });
    let place = |part| {
        let keys = texts.each_ref().map(|text| xxh3_64(format!("{part} of {text}").as_bytes()));
        place_of(share.bookmarks.iter().find(|bookmark| keys.contains(&bookmark.key))?)
    };
    let places: Vec<_> = (0..parts).map(place).collect();
    if places.iter().any(Option::is_some) { Some(places) } else { None }
}

/// A correction of the data changes the keys. If every part has a bookmark, their order still tells
/// which is whose.
fn places_by_position(
    parts: usize,
    bookmarks: &[Bookmark],
    files: &[usize],
) -> Option<Vec<Option<Place>>> {
    let mut places = Vec::new();
    for place in bookmarks.iter().filter_map(place_of) {
        places.push((files.iter().position(|&file| file as u64 == place[0])?, place));
    }
    if places.len() != parts {
        return None;
    }
    places.sort_unstable();
    Some(places.into_iter().map(|(_, place)| Some(place)).collect())
}

/// The records that start within one of `parts` equal stretches of the `files`, laid end to end.
fn records_of_part(index: &Index, files: &[usize], part: usize, parts: usize) -> Vec<Range<u64>> {
    let total: u128 = index.files.iter().map(|file| u128::from(file.file.size)).sum();
    let bounds = [part, part + 1].map(|part| total * part as u128 / parts as u128);
    let mut before = 0;
    let mut ranges = Vec::new();
    for file in files.iter().map(|&file| &index.files[file]) {
        let size = u128::from(file.file.size);
        let [first, end] = bounds.map(|bound| {
            let offset = bound.saturating_sub(before).min(size) as u64;
            file.records.start + file.counts.offsets.count_below(offset)
        });
        if first < end {
            ranges.push(first..end);
        }
        before += size;
    }
    ranges
}

/// The records of a part's `ranges` that hadn't been used up at `place`.
fn after_place(
    index: &Index,
    mut ranges: Vec<Range<u64>>,
    [shard, offset, used_records, tokens]: Place,
    how: Shuffling,
    seed: Seed,
    used_tokens: &mut BTreeMap<u64, u64>,
) -> Vec<Range<u64>> {
    let Some(file) = index.files.get(shard as usize) else { return ranges };
    let Some(current) = ranges.iter().position(|range| file.records.contains(&range.start)) else {
        return ranges;
    };
    // A correction may have moved the window's first record by a few bytes.
    let offsets = &file.counts.offsets;
    let after = offsets.count_below(offset);
    let distance = |&record: &u64| offsets.get(record).map_or(u64::MAX, |at| at.abs_diff(offset));
    let first = [after, after.saturating_sub(1)].into_iter().min_by_key(distance).unwrap_or(after);
    ranges.drain(..current);
    ranges[0].start = (file.records.start + first).clamp(ranges[0].start, ranges[0].end);

    let size = if how.buffer > 0 { how.buffer.div_ceil(how.parts) } else { PLAIN_WINDOW };
    // Taking a range's records also removes them from it.
    let mut window: Vec<_> = ranges.iter_mut().flatten().take(size).collect();
    if how.buffer > 0 {
        seed.derive("shard", shard).derive("window", offset).rng().shuffle(&mut window);
    }
    let unused = window.get(used_records as usize..).unwrap_or_default();
    if let Some(&record) = unused.first() {
        used_tokens.insert(record, tokens.min(index.tokens_in(record..record + 1)));
    }
    ranges.extend(unused.iter().map(|&record| record..record + 1));
    ranges
}
