//! What the CF conventions say of a NetCDF variable: whether it is data, and what its numbers mean.

use netcdf_reader::{NcAttrValue, NcType, NcVariable};
use nilas_core::{Error, Result};

use super::store::own_name;
use super::{POLE_HOLE, Quantity, ZERO_FILL};
use crate::sea_ice::names::{Wildcard, suggests_concentration};

const CONCENTRATION: &str = "sea_ice_area_fraction";

pub fn text(variable: &NcVariable, name: &str) -> String {
    let text = variable.attribute(name).and_then(|attribute| attribute.value.as_string());
    text.unwrap_or_default().trim_matches([' ', '\0']).to_owned()
}

pub fn numbers(variable: &NcVariable, name: &str) -> Vec<f64> {
    variable.attribute(name).and_then(|attribute| attribute.value.as_f64_vec()).unwrap_or_default()
}

fn is_field(variable: &NcVariable, all: &[NcVariable]) -> bool {
    let name = own_name(variable).to_lowercase();
    let serves = |other| {
        ["coordinates", "bounds", "ancillary_variables"]
            .iter()
            .any(|role| text(other, role).split(' ').any(|word| word == own_name(variable)))
    };
    variable.ndim() >= 2
        && variable.dtype.is_primitive()
        && !matches!(variable.dtype, NcType::Char | NcType::String)
        && !["lat", "lon", "latitude", "longitude"].contains(&name.as_str())
        && !["_bnds", "_bounds"].iter().any(|ending| name.ends_with(ending))
        && !all.iter().any(serves)
}

/// The one that is `wanted`. With no name, that is the only concentration, or else the only field.
pub fn choose<'a>(all: &'a [NcVariable], wanted: Option<&str>) -> Result<&'a NcVariable> {
    if let Some(exact) = all.iter().find(|variable| Some(variable.name.as_str()) == wanted) {
        return Ok(exact);
    }
    let mut fields: Vec<_> = all.iter().filter(|variable| is_field(variable, all)).collect();
    let everywhere = fields.clone();
    // What a file has in groups beside its main variables is supplementary.
    if fields.iter().any(|field| !field.name.contains('/')) {
        fields.retain(|field| !field.name.contains('/'));
    }
    let is_ice = |variable: &&NcVariable| text(variable, "standard_name") == CONCENTRATION;
    let candidates: Vec<_> = match wanted {
        Some(wanted) => {
            let pattern = Wildcard::new(wanted)?;
            let tests: [&dyn Fn(&NcVariable) -> bool; 4] = [
                &|variable| !variable.name.contains('/') && pattern.matches(&variable.name),
                &|variable| pattern.matches(own_name(variable)),
                &|variable| pattern.matches(&variable.name),
                &|variable| text(variable, "standard_name") == wanted,
            ];
            let grids = || all.iter().filter(|variable| variable.ndim() >= 2);
            let mut found =
                tests.iter().map(|fits| Vec::from_iter(grids().filter(|variable| fits(variable))));
            found.find(|found| !found.is_empty()).unwrap_or_default()
        }
        None if fields.iter().any(is_ice) => fields.iter().copied().filter(is_ice).collect(),
        None => fields.clone(),
    };
    let names = |variables: &[&NcVariable]| {
        variables.iter().map(|variable| variable.name.as_str()).collect::<Vec<_>>().join(", ")
    };
    match (&candidates[..], wanted) {
        ([only], _) => Ok(only),
        ([], None) => Err(Error::invalid("it has no variable on a grid")),
        ([], Some(wanted)) => Err(Error::invalid(format!(
            "it has no variable {wanted}; set --variable to one of {}",
            names(&everywhere)
        ))),
        (several, _) => Err(Error::invalid(format!(
            "it has several candidate variables: {}; choose with --variable",
            names(several)
        ))),
    }
}

/// From stored numbers to values.
pub struct Packing {
    scale: f64,
    offset: f64,
    /// What to add to a negative number of a type that is really unsigned.
    wrap: f64,
    flags: Vec<f64>,
    pole_hole: Option<f64>,
    valid: [f64; 2],
    /// Whether `valid` applies after the scale and the offset. CF forbids that, and older files do it.
    valid_when_unpacked: bool,
}

impl Packing {
    pub fn of(variable: &NcVariable) -> Self {
        let (bits, default_fill) = match variable.dtype {
            NcType::Byte => (8, None),
            NcType::Short => (16, Some(-32767.0)),
            NcType::Int => (32, Some(-2_147_483_647.0)),
            NcType::UShort => (0, Some(65535.0)),
            NcType::Float | NcType::Double => (0, Some(9.969_209_968_386_869e36)),
            _ => (0, None),
        };
        let wrap = if bits > 0 && text(variable, "_Unsigned").eq_ignore_ascii_case("true") {
            2f64.powi(bits)
        } else {
            0.0
        };
        let numbers = |name: &str| numbers(variable, name);
        let as_stored = |number: f64| match variable.dtype {
            NcType::Float => f64::from(number as f32),
            _ if number < 0.0 => number + wrap,
            _ => number,
        };
        let fill = numbers("_FillValue").first().copied().or(default_fill);
        // NSIDC-0079 spells it without the underscore.
        let flags =
            ["FillValue", "missing_value", "flag_values"].into_iter().flat_map(numbers).chain(fill);
        let bound = |name, end, open| {
            numbers("valid_range")
                .get(end)
                .or(numbers(name).first())
                .copied()
                .filter(|bound: &f64| !bound.is_nan())
                .map_or(open, as_stored)
        };
        let is_float = |name: &&str| {
            matches!(
                variable.attribute(name).map(|found| &found.value),
                Some(NcAttrValue::Floats(_) | NcAttrValue::Doubles(_))
            )
        };
        let scale = numbers("scale_factor").first().copied().unwrap_or(1.0);
        let offset = numbers("add_offset").first().copied().unwrap_or(0.0);
        Self {
            scale,
            offset,
            wrap,
            flags: flags.map(as_stored).collect(),
            pole_hole: (text(variable, "flag_meanings").split(' ').zip(numbers("flag_values")))
                .find_map(|(meaning, flag)| {
                    meaning.starts_with("pole_hole").then(|| as_stored(flag))
                }),
            valid: [bound("valid_min", 0, f64::MIN), bound("valid_max", 1, f64::MAX)],
            valid_when_unpacked: !matches!(variable.dtype, NcType::Float | NcType::Double)
                && ["valid_range", "valid_min", "valid_max"].iter().any(is_float),
        }
    }

    /// Whether the valid values end at 1.
    fn ends_at_one(&self) -> bool {
        let end = self.valid[1];
        let end = if self.valid_when_unpacked { end } else { end * self.scale + self.offset };
        (end - 1.0).abs() < 1e-3
    }

    pub fn unpack(&self, stored: f64) -> f32 {
        let stored = if stored < 0.0 { stored + self.wrap } else { stored };
        let value = stored * self.scale + self.offset;
        // Half a step of slack, since a scale such as 0.004 isn't exact.
        let (judged, slack) =
            if self.valid_when_unpacked { (value, self.scale.abs() / 2.0) } else { (stored, 0.0) };
        let is_valid = (self.valid[0] - slack..=self.valid[1] + slack).contains(&judged)
            && !self.flags.contains(&stored);
        match is_valid {
            true => value as f32,
            false if Some(stored) == self.pole_hole => POLE_HOLE,
            false if value == 0.0 => ZERO_FILL,
            false => f32::NAN,
        }
    }
}

pub fn quantity(variable: &NcVariable) -> Quantity {
    let is_named = suggests_concentration(own_name(variable))
        || suggests_concentration(&text(variable, "long_name"));
    match quantity_of(&text(variable, "standard_name"), &text(variable, "units"), is_named) {
        // NOAA's OISST calls its fractions percent.
        Quantity::Concentration(Some(_)) if Packing::of(variable).ends_at_one() => {
            Quantity::Concentration(Some(1.0))
        }
        quantity => quantity,
    }
}

/// `is_named` tells whether its name suggests concentration.
pub fn quantity_of(standard_name: &str, units: &str, is_named: bool) -> Quantity {
    let units = units.to_lowercase();
    let is_percent = units == "%" || units.starts_with("percent");
    let is_share = is_percent
        || ["", "1", "none"].contains(&units.as_str())
        || units.contains("fraction")
        || units.contains("0 - 1")
        || units.contains("0-1");
    let may_be = standard_name.is_empty() && is_share;
    match (standard_name == CONCENTRATION || (may_be && is_named), may_be) {
        // Files in percent often claim the units "1", so short of a percent sign the values decide.
        (true, _) => Quantity::Concentration(is_percent.then_some(100.0)),
        (false, true) => Quantity::Unknown,
        (false, false) => Quantity::Other,
    }
}
