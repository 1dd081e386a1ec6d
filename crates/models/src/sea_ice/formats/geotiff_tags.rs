//! What GeoTIFF's and GDAL's tags say of a file's values and of where its cells lie.

use std::io::{Read, Seek};

use nilas_core::{Error, Result};
use tiff::decoder::Decoder;
use tiff::tags::Tag;

use crate::sea_ice::geometry::Geometry;
use crate::sea_ice::projection::Projection;

const GDAL_METADATA: Tag = Tag::Unknown(42112);
const RASTER_TYPE: u32 = 1025;
const PIXEL_IS_POINT: u32 = 2;
const GEOGRAPHIC_SYSTEM: u32 = 2048;
const PROJECTED_SYSTEM: u32 = 3072;

pub struct Meaning {
    pub scale: Option<f64>,
    pub offset: Option<f64>,
    pub no_data: Option<f64>,
    pub units: String,
}

pub fn meaning(tiff: &mut Decoder<impl Read + Seek>) -> Result<Meaning> {
    let metadata = tiff.get_tag_ascii_string(GDAL_METADATA).unwrap_or_default();
    // Each is <Item name="…" role="…">value</Item>. A conversion from NetCDF keeps CF's names.
    let item = |names: [&str; 2]| {
        names.iter().find_map(|name| {
            let (_, rest) = metadata.split_once(&format!("<Item name=\"{name}\""))?;
            Some(rest.split_once('>')?.1.split_once('<')?.0.trim())
        })
    };
    let number = |what: &str, text: Option<&str>| {
        let parsed = text.map(|text| {
            text.parse().map_err(|_| Error::invalid(format!("its {what} is {text:?}")))
        });
        parsed.transpose()
    };
    let no_data = tiff.get_tag_ascii_string(Tag::GdalNodata).ok();
    Ok(Meaning {
        scale: number("scale", item(["SCALE", "scale_factor"]))?,
        offset: number("offset", item(["OFFSET", "add_offset"]))?,
        no_data: number("no-data value", no_data.as_deref().map(str::trim))?,
        units: item(["UNITTYPE", "units"]).unwrap_or_default().to_owned(),
    })
}

pub fn geometry(tiff: &mut Decoder<impl Read + Seek>, grid: [usize; 2]) -> Geometry {
    let keys = tiff.get_tag_u32_vec(Tag::GeoKeyDirectoryTag).unwrap_or_default();
    let key = |id| {
        keys.as_chunks::<4>().0.iter().skip(1).find(|key| key[..2] == [id, 0]).map(|key| key[3])
    };
    let projection = key(PROJECTED_SYSTEM).or(key(GEOGRAPHIC_SYSTEM)).and_then(Projection::of_epsg);
    let mut numbers = |tag| tiff.get_tag_f64_vec(tag).unwrap_or_default();
    let [scale, tie, matrix] =
        [Tag::ModelPixelScaleTag, Tag::ModelTiepointTag, Tag::ModelTransformationTag]
            .map(&mut numbers);
    let (mut corner, pitch) = match (&scale[..], &tie[..], &matrix[..]) {
        (&[across, down, _], &[column, row, _, x, y, _], _) => {
            ([y + row * down, x - column * across], [-down, across])
        }
        (.., &[across, 0.0, _, x, 0.0, down, _, y, ..]) => ([y, x], [down, across]),
        _ => return Geometry::default(),
    };
    // GDAL gives a picture that has no place on Earth the pixels' own numbers.
    if (corner, pitch) == ([0.0; 2], [1.0; 2]) || !pitch.iter().all(|pitch| pitch.is_normal()) {
        return Geometry::default();
    }
    if key(RASTER_TYPE) == Some(PIXEL_IS_POINT) {
        corner = [0, 1].map(|axis| corner[axis] - pitch[axis] / 2.0);
    }
    Geometry::regular(projection, grid, corner, pitch)
}
