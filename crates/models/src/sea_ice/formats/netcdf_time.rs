//! From a NetCDF time axis to dates.

use netcdf_reader::NcVariable;
use netcdf_reader::cf::time::{CfCalendar, decode_time_exact, parse_time_units};
use nilas_core::{Error, Result, ensure};

use super::netcdf_variable::text;
use super::store::{Store, own_name};
use crate::sea_ice::{Date, Step};

pub struct Times {
    pub dates: Vec<Date>,
    pub step: Step,
    /// Whether their bounds have given some another date than their own.
    pub are_moved: bool,
}

pub fn is_time(file: &Store, variable: &NcVariable) -> bool {
    has_epoch(variable) || written_out(file, variable).is_some()
}

fn has_epoch(variable: &NcVariable) -> bool {
    text(variable, "units").to_lowercase().contains(" since ")
}

/// Numbers such as 20150131.5, which CF doesn't know and CDO writes.
fn written_out(file: &Store, time: &NcVariable) -> Option<Vec<Date>> {
    let is_named = ["time", "date"].iter().any(|name| own_name(time).eq_ignore_ascii_case(name));
    if has_epoch(time) || time.ndim() > 1 || !(is_named || text(time, "units").contains("%Y%m%d")) {
        return None;
    }
    let date = |&value: &f64| {
        let digits = (1e7..1e8).contains(&value).then_some(value as u32)?;
        Date::new(digits as i32 / 10_000, digits / 100 % 100, digits % 100)
    };
    file.read_all(time).ok()?.iter().map(date).collect()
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

/// With `is_old`, bounds and the steps of other calendars are passed over.
pub fn times(file: &Store, time: &NcVariable, is_old: bool) -> Result<Times> {
    if let Some(dates) = written_out(file, time) {
        return Ok(Times { dates, step: Step::Day, are_moved: false });
    }
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("its times, in {:?}, can't be read: {cause}", text(time, "units")))
    };
    let (units, divisor) = plain_units(&text(time, "units"));
    let calendar = CfCalendar::parse(&text(time, "calendar"));
    let step = match calendar {
        CfCalendar::NoLeap if !is_old => Step::NoLeapDay,
        CfCalendar::Day360 if !is_old => Step::Day360,
        _ => Step::Day,
    };
    // CF's month is a twelfth of a year, but those who write this mean the calendar's.
    let counts_months = units.starts_with("month") && !is_old;
    let units = if counts_months {
        units.replacen("months", "month", 1).replacen("month", "days", 1)
    } else {
        units
    };
    let reference = parse_time_units(&units, calendar).map_err(|cause| unreadable(&cause))?;
    let day_at = |value: f64| {
        let moment =
            decode_time_exact(value / divisor, &reference).map_err(|cause| unreadable(&cause))?;
        let (year, month, day) = (moment.year, u32::from(moment.month), u32::from(moment.day));
        let date = match step {
            Step::Day360 => {
                step.date(360 * (i64::from(year) - 1970) + i64::from(30 * month + day) - 31)
            }
            _ => Date::new(year, month, day),
        };
        let date = date.ok_or_else(|| {
            unreadable(&format!("{year}-{month}-{day} is no day of our calendar"))
        })?;
        // A midnight that rounding has put just before itself.
        let is_midnight = (moment.hour, moment.minute, moment.second) == (23, 59, 59)
            && moment.nanosecond > 999_000_000;
        Result::Ok((
            step.after(date, is_midnight.into()).unwrap_or(date),
            Date::new(year, month, 1),
        ))
    };
    let values = file.read_all(time).map_err(|cause| unreadable(&cause))?;
    ensure!(
        values.windows(2).all(|pair| pair[0] != pair[1]),
        "it holds one of its times more than once"
    );
    if counts_months {
        let first = day_at(0.0)?.1;
        let month = |value: &f64| {
            Step::Month.after(first.filter(|_| value.is_finite())?, value.floor() as i64)
        };
        let dates = values.iter().map(month).collect::<Option<_>>();
        return Ok(Times {
            dates: dates.ok_or_else(|| unreadable(&"they pass the year 9999"))?,
            step: Step::Month,
            are_moved: false,
        });
    }

    let bounds = file.named(&text(time, "bounds"), time).filter(|_| !is_old);
    let bounds = bounds
        .map(|bounds| file.read_all(bounds))
        .transpose()
        .map_err(|cause| unreadable(&cause))?;
    // Some files declare bounds and never fill them.
    let is_sound = |bounds: &Vec<f64>| {
        bounds.len() == 2 * values.len() && bounds.chunks(2).all(|pair| pair[0] < pair[1])
    };
    let bounds = bounds.filter(is_sound).unwrap_or_default();
    let mut times = Times { dates: Vec::new(), step, are_moved: false };
    for (index, &value) in values.iter().enumerate() {
        let mut date = day_at(value)?;
        if let Some(&[start, end]) = bounds.get(2 * index..2 * index + 2) {
            let is_month = (28..=31).contains(&step.between(day_at(start)?.0, day_at(end)?.0));
            if is_month || !(start..end).contains(&value) {
                let middle = day_at(start.midpoint(end))?;
                times.are_moved |= middle.0 != date.0;
                date = middle;
            }
            if is_month {
                (times.step, date.0) = (Step::Month, date.1.unwrap_or(date.0));
            }
        }
        times.dates.push(date.0);
    }
    Ok(times)
}
