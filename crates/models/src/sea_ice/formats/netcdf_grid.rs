//! Where a NetCDF variable's cells lie, by CF's coordinates and grid mappings.

use netcdf_reader::{NcDimension, NcVariable};

use super::netcdf_axes::is_along;
use super::netcdf_variable::{numbers, text};
use super::store::{Store, own_name};
use crate::sea_ice::geometry::Geometry;
use crate::sea_ice::projection::{Ellipsoid, Polar, Projection, WGS_84};

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Metres,
    Degrees,
    Unknown,
}

pub fn geometry(
    store: &Store,
    variable: &NcVariable,
    [rows, columns]: [&NcDimension; 2],
) -> Geometry {
    let (mut rows, row_unit) =
        coordinates(store, rows, ["y", "lat"]).unwrap_or((Vec::new(), Unit::Unknown));
    let (mut columns, column_unit) =
        coordinates(store, columns, ["x", "lon"]).unwrap_or((Vec::new(), Unit::Unknown));
    let mapping = text(variable, "grid_mapping");
    let mapping = store.named(mapping.split(':').next().unwrap_or_default(), variable);
    let projection = match (row_unit, column_unit, mapping) {
        (Unit::Degrees, Unit::Degrees, _) => Some(Projection::LatitudeLongitude),
        (Unit::Metres, Unit::Metres, Some(mapping)) => polar(mapping).map(|polar| {
            for (places, name) in [(&mut rows, "false_northing"), (&mut columns, "false_easting")] {
                let shift = numbers(mapping, name).first().copied().unwrap_or(0.0);
                places.iter_mut().for_each(|place| *place -= shift);
            }
            Projection::Polar(polar)
        }),
        _ => None,
    };
    Geometry { projection, rows, columns }
}

/// `starts` are how the names of such coordinates start: on a projection, and on the globe.
fn coordinates(store: &Store, axis: &NcDimension, starts: [&str; 2]) -> Option<(Vec<f64>, Unit)> {
    let named =
        |variable: &NcVariable, start: &str| own_name(variable).to_lowercase().starts_with(start);
    let along = || store.variables.iter().filter(|other| is_along(other, axis));
    let variable = (along().find(|other| own_name(other) == axis.name))
        .or_else(|| along().find(|other| starts.iter().any(|start| named(other, start))))?;
    let units = text(variable, "units").to_lowercase();
    let is_angle = match units
        .trim_start_matches("degrees")
        .trim_start_matches("degree")
        .trim_matches([' ', '_'])
    {
        "" => named(variable, starts[1]),
        direction => {
            units.starts_with("degree")
                && direction.starts_with(if starts[0] == "y" { 'n' } else { 'e' })
        }
    };
    let (factor, unit) = match units.trim_end_matches('s') {
        "m" | "meter" | "metre" => (1.0, Unit::Metres),
        "km" | "kilometer" | "kilometre" => (1e3, Unit::Metres),
        _ if is_angle => (1.0, Unit::Degrees),
        _ => (1.0, Unit::Unknown),
    };
    let places = store.read_all(variable).ok()?;
    // The rows' own numbers say nothing of which way is up.
    let is_count = unit == Unit::Unknown && places.windows(2).all(|pair| pair[1] - pair[0] == 1.0);
    let is_ordered = places.is_sorted_by(|a, b| a < b) || places.is_sorted_by(|a, b| a > b);
    let is_usable = is_ordered && !is_count && places.iter().all(|place| place.is_finite());
    is_usable.then(|| (places.into_iter().map(|place| place * factor).collect(), unit))
}

fn polar(mapping: &NcVariable) -> Option<Polar> {
    let number =
        |names: &[&str]| names.iter().find_map(|name| numbers(mapping, name).first().copied());
    // PROJ writes only the parallel of a polar stereographic projection.
    let pole = number(&["latitude_of_projection_origin"])
        .or(number(&["standard_parallel"]).map(|parallel| 90_f64.copysign(parallel)));
    let pole = pole.filter(|latitude| latitude.abs() == 90.0)?;
    let true_latitude = match text(mapping, "grid_mapping_name").as_str() {
        "polar_stereographic" => {
            let at_the_pole =
                number(&["scale_factor_at_projection_origin"]).filter(|scale| *scale == 1.0);
            Some(number(&["standard_parallel"]).or(at_the_pole.map(|_| pole))?.abs())
        }
        "lambert_azimuthal_equal_area" => None,
        _ => return None,
    };
    let ellipsoid =
        number(&["semi_major_axis", "semimajor_radius", "earth_radius"]).map_or(WGS_84, |radius| {
            let by_inverse =
                number(&["inverse_flattening"]).filter(|inverse| *inverse > 0.0).map(f64::recip);
            let by_axes =
                number(&["semi_minor_axis", "semiminor_radius"]).map(|minor| 1.0 - minor / radius);
            Ellipsoid { radius, flattening: by_inverse.or(by_axes).unwrap_or(0.0) }
        });
    // NOAA's climate data record has the opposite meridian under the second name.
    let longitude =
        number(&["longitude_of_projection_origin", "straight_vertical_longitude_from_pole"])?;
    let is_sound = ellipsoid.radius > 0.0
        && (0.0..0.01).contains(&ellipsoid.flattening)
        && longitude.is_finite()
        && true_latitude.is_none_or(|latitude| latitude <= 90.0);
    is_sound.then_some(Polar { is_north: pole > 0.0, longitude, true_latitude, ellipsoid })
}
