//! From a NetCDF time axis to dates.

use netcdf_reader::cf::time::{CfCalendar, decode_time_exact, parse_time_units};
use netcdf_reader::{NcFile, NcVariable};
use nilas_core::{Error, Result};

use super::netcdf_variable::text;
use crate::sea_ice::date::Date;

pub fn is_time(file: &NcFile, variable: &NcVariable) -> bool {
    has_epoch(variable) || written_out(file, variable).is_some()
}

fn has_epoch(variable: &NcVariable) -> bool {
    text(variable, "units").to_lowercase().contains(" since ")
}

/// Numbers such as 20150131.5, which CF doesn't know and CDO writes.
fn written_out(file: &NcFile, time: &NcVariable) -> Option<Vec<Date>> {
    let is_named = ["time", "date"].iter().any(|name| time.name.eq_ignore_ascii_case(name));
    if has_epoch(time) || time.ndim() > 1 || !(is_named || text(time, "units").contains("%Y%m%d")) {
        return None;
    }
    let date = |&value: &f64| {
        let digits = (1e7..1e8).contains(&value).then_some(value as u32)?;
        Date::new(digits as i32 / 10_000, digits / 100 % 100, digits % 100)
    };
    file.read_variable_as_f64(&time.name).ok()?.iter().map(date).collect()
}

/// Time units without what CF allows and the parser refuses, and what to divide the values by for them.
/// The time zone goes too: the days of the file's own zone are the ones that its maker meant.
fn plain_units(units: &str) -> (String, f64) {
    let units = units.to_lowercase();
    let (unit, epoch) = units.split_once(" since ").unwrap_or_default();
    let (unit, divisor) = match unit.trim().trim_end_matches('s') {
        "sec" => ("seconds", 1.0),
        "millisecond" => ("seconds", 1e3),
        "microsecond" => ("seconds", 1e6),
        "nanosecond" => ("seconds", 1e9),
        _ => (unit, 1.0),
    };
    let (day, rest) = epoch.trim().split_once([' ', 't']).unwrap_or((epoch.trim(), ""));
    let time =
        rest.trim().split(|mark: char| !mark.is_ascii_digit() && !":.".contains(mark)).next();
    (format!("{unit} since {} {}", day.trim_end_matches('z'), time.unwrap_or_default()), divisor)
}

pub fn dates(file: &NcFile, time: &NcVariable) -> Result<Vec<Date>> {
    if let Some(dates) = written_out(file, time) {
        return Ok(dates);
    }
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("its times, in {:?}, can't be read: {cause}", text(time, "units")))
    };
    let (units, divisor) = plain_units(&text(time, "units"));
    let reference = parse_time_units(&units, CfCalendar::parse(&text(time, "calendar")))
        .map_err(|cause| unreadable(&cause))?;
    let date = |&value: &f64| {
        let moment =
            decode_time_exact(value / divisor, &reference).map_err(|cause| unreadable(&cause))?;
        let year = moment.year;
        let month = moment.month;
        let day = moment.day;
        let date = Date::new(year, month.into(), day.into()).ok_or_else(|| {
            unreadable(&format!("{year}-{month}-{day} is no day of our calendar"))
        })?;
        // A midnight that rounding has put just before itself.
        let is_midnight = (moment.hour, moment.minute, moment.second) == (23, 59, 59)
            && moment.nanosecond > 999_000_000;
        Ok(date.plus(is_midnight.into()).unwrap_or(date))
    };
    let values = file.read_variable_as_f64(&time.name).map_err(|cause| unreadable(&cause))?;
    values.iter().map(date).collect()
}
