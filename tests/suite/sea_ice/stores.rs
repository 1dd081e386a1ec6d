//! Zarr's conventions and limits, and dates that are stored as text.

use nilas_core::files;
use nilas_models::Series;
use nilas_tests::{Result, Suite, assert_fails};
use serde_json::{Value, json};

use super::{input, valid_count_and_mean};

pub fn register(suite: &mut Suite) {
    suite.test(zarr_masks_by_its_fill_attribute_and_allows_nan_in_attributes);
    suite.test(an_absent_chunk_has_the_fill_value);
    suite.test(a_store_cannot_claim_more_than_the_limits);
    suite.test(dates_may_be_text);
}

fn zarr_masks_by_its_fill_attribute_and_allows_nan_in_attributes() -> Result<()> {
    for name in ["fill_zero_v3.zarr", "fill_999_v3.zarr", "nan_attribute_v2.zarr"] {
        let found = valid_count_and_mean(&Series::open(input(name))?)?;
        assert_eq!(found, (6144, "0.33361".into()), "{name}");
    }
    Ok(())
}

/// A store of version 3 with one day of 2 × 2 bytes, whose first chunk is `chunk`.
fn write_store(changes: Value, chunk: &[u8]) -> Result<()> {
    let mut array = json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": [2, 2],
        "data_type": "uint8",
        "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": [1, 2] } },
        "chunk_key_encoding": { "name": "default", "configuration": { "separator": "/" } },
        "fill_value": 0,
        "codecs": [{ "name": "bytes" }],
        "attributes": { "units": "m", "_FillValue": 255 },
    });
    array.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    files::write("a.zarr/zarr.json".as_ref(), br#"{"zarr_format": 3, "node_type": "group"}"#)?;
    files::write("a.zarr/v/zarr.json".as_ref(), array.to_string().as_bytes())?;
    Ok(files::write("a.zarr/v/c/0/0".as_ref(), chunk)?)
}

fn an_absent_chunk_has_the_fill_value() -> Result<()> {
    for (fill, expected) in [(0, (3, "2.00000".into())), (255, (1, "6.00000".into()))] {
        write_store(json!({ "fill_value": fill }), &[6, 255])?;
        assert_eq!(valid_count_and_mean(&Series::open("a.zarr")?)?, expected);
    }
    Ok(())
}

fn a_store_cannot_claim_more_than_the_limits() -> Result<()> {
    let read = || Series::open("a.zarr").and_then(|series| series.day(0));
    write_store(json!({ "shape": [2, 100_000] }), &[])?;
    assert_fails(read(), &["a.zarr", "8192"]);
    let vast = json!({ "name": "regular", "configuration": { "chunk_shape": [1 << 20, 1 << 20] } });
    write_store(json!({ "chunk_grid": vast }), &[])?;
    assert_fails(read(), &["a.zarr", "1 GiB"]);

    // Zstandard frames of one block that repeats the byte 7. Each says how long it is.
    let frame = |claimed: u64, repeats: u32| {
        let block = (repeats << 3 | 0b011).to_le_bytes();
        [&[0x28, 0xb5, 0x2f, 0xfd, 0xc0, 0x38], &claimed.to_le_bytes()[..], &block[..3], &[7]]
            .concat()
    };
    let codecs = json!({ "codecs": [
        { "name": "bytes" },
        { "name": "zstd", "configuration": { "level": 0, "checksum": false } },
    ] });
    write_store(codecs.clone(), &frame(2, 2))?;
    assert_eq!(read()?.values.as_slice(), Some(&[7.0, 7.0, 0.0, 0.0][..]));
    for chunk in [frame(1 << 50, 2), frame(100_000, 100_000)] {
        write_store(codecs.clone(), &chunk)?;
        assert_fails(read(), &["a.zarr", "chunk c/0/0", "damaged"]);
    }
    Ok(())
}

fn dates_may_be_text() -> Result<()> {
    let series = Series::open(input("text_dates.nc"))?;
    assert_eq!(series.span(), Some(["2015-01-01".parse()?, "2015-02-09".parse()?]));
    assert_eq!(valid_count_and_mean(&series)?, (7040, "0.19807".into()));
    Ok(())
}
