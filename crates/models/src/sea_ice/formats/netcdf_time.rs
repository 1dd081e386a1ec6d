//! From a NetCDF time axis to dates.

use netcdf_reader::cf::time::{CfCalendar, decode_time_exact, parse_time_units};
use netcdf_reader::{NcType, NcVariable};
use nilas_core::{Error, Result, ensure};

use super::netcdf_variable::{numbers, text};
use super::store::{Store, own_name};
use crate::sea_ice::date::DatePattern;
use crate::sea_ice::{Date, Step};

pub struct Times {
    pub dates: Vec<Date>,
    pub step: Step,
    pub notice: Option<&'static str>,
}

pub fn is_time(file: &Store, variable: &NcVariable) -> bool {
    if is_text(variable) {
        let name = own_name(variable).to_lowercase();
        return name.contains("time") || name.contains("date") || name == "day";
    }
    has_epoch(variable) || written_out(file, variable).is_some()
}

pub fn is_text(variable: &NcVariable) -> bool {
    matches!(variable.dtype, NcType::Char | NcType::String)
}

/// Dates that are stored as text, such as 2015-01-31, 2015-01-31T06:00 or, for a month, 2015-01.
fn from_text(file: &Store, time: &NcVariable, pattern: Option<&str>) -> Result<Times> {
    let pattern = pattern.map(DatePattern::new).transpose()?;
    let months = DatePattern::new("%Y-%m")?;
    let texts = file.read_strings(time)?;
    ensure!(
        texts.windows(2).all(|pair| pair[0] != pair[1]),
        "it holds one of its times more than once"
    );
    let mut times = Times { dates: Vec::new(), step: Step::Day, notice: None };
    for text in &texts {
        let text = text.trim_matches([' ', '\0']);
        let mut date = text.parse().ok().or_else(|| pattern?.last_in(text));
        if date.is_none() && text.len() == "2015-01".len() {
            (date, times.step) = (months.last_in(text), Step::Month);
        }
        times.dates.push(date.ok_or_else(|| {
            Error::invalid(format!(
                "its time {text:?} is no date that can't be misread; give a --date_pattern, such as %d/%m/%Y"
            ))
        })?);
    }
    Ok(times)
}

/// The start and the end of each time. It is empty if the file gives none. A blank pair is taken
/// to lie around its time as the first filled one does.
fn bounds_of(file: &Store, time: &NcVariable, values: &[f64]) -> Result<Vec<[f64; 2]>> {
    let Some(variable) = file.named(&text(time, "bounds"), time) else { return Ok(Vec::new()) };
    let (stored, fill) = (file.read_all(variable)?, numbers(variable, "_FillValue"));
    // NetCDF's default fill value is near 1e37, and xarray's for a date is the lowest integer.
    let is_filled = |bound: &f64| bound.abs() < 9e18 && !fill.contains(bound);
    let is_sound = |pair: &[f64; 2]| pair.iter().all(is_filled) && pair[0] < pair[1];
    let pairs = stored.as_chunks::<2>().0.iter().zip(values);
    let first = pairs.clone().find(|(pair, _)| is_sound(pair));
    let Some((first, first_value)) = first.filter(|_| stored.len() == 2 * values.len()) else {
        return Ok(Vec::new());
    };
    let bounds = pairs.map(|(pair, value)| match is_sound(pair) {
        true => *pair,
        false => first.map(|bound| bound - first_value + value),
    });
    Ok(bounds.collect())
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

/// `pattern` is the user's `date_pattern`, for times that are stored as text.
pub fn times(file: &Store, time: &NcVariable, pattern: Option<&str>) -> Result<Times> {
    if is_text(time) {
        return from_text(file, time, pattern);
    }
    if let Some(dates) = written_out(file, time) {
        return Ok(Times { dates, step: Step::Day, notice: None });
    }
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("its times, in {:?}, can't be read: {cause}", text(time, "units")))
    };
    let (units, divisor) = plain_units(&text(time, "units"));
    let calendar = CfCalendar::parse(&text(time, "calendar"));
    let step = match calendar {
        CfCalendar::NoLeap => Step::NoLeapDay,
        CfCalendar::Day360 => Step::Day360,
        _ => Step::Day,
    };
    // CF's month is a twelfth of a year, but those who write this mean the calendar's.
    let counts_months = units.starts_with("month");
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
            notice: None,
        });
    }

    let bounds = bounds_of(file, time, &values).map_err(|cause| unreadable(&cause))?;
    let mut times = Times { dates: Vec::new(), step, notice: None };
    if bounds.is_empty() && !text(time, "bounds").is_empty() {
        times.notice = Some(
            "declares time bounds that are blank or absent, so each field is dated by its time stamp; \
             a mean that is stamped with the end of its day or month is then dated one step late",
        );
    }
    for (index, &value) in values.iter().enumerate() {
        let mut date = day_at(value)?;
        if let Some(&[start, end]) = bounds.get(index) {
            let is_month = (28..=31).contains(&step.between(day_at(start)?.0, day_at(end)?.0));
            if is_month || !(start..end).contains(&value) {
                date = day_at(start.midpoint(end))?;
            }
            if is_month {
                (times.step, date.0) = (Step::Month, date.1.unwrap_or(date.0));
            }
        }
        times.dates.push(date.0);
    }
    Ok(times)
}
