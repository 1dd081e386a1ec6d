use std::fmt;
use std::str::FromStr;

use jiff::ToSpan;
use nilas_core::{Error, Result};

/// A day of the calendar.
///
/// ```
/// use nilas_models::Date;
///
/// assert_eq!("19790101".parse::<Date>()?.to_string(), "1979-01-01");
/// assert!("1979-02-30".parse::<Date>().is_err());
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Date(pub(super) jiff::civil::Date);

impl Date {
    /// The days from `earlier` to this one.
    pub fn days_since(self, earlier: Self) -> i64 {
        self.0.duration_since(earlier.0).as_hours() / 24
    }

    pub(super) fn series(self) -> impl Iterator<Item = Self> {
        self.0.series(1.day()).map(Self)
    }

    /// The first date in a file's name.
    pub(super) fn find(name: &str) -> Option<Self> {
        let numbers: Vec<_> = digit_runs(name).collect();
        (0..numbers.len()).find_map(|start| match numbers[start..] {
            [whole, ..] if whole.len() == 8 => Self::from_numbers(&[whole]),
            [year, month, day, ..] if month.len() == 2 && day.len() == 2 => {
                Self::from_numbers(&[year, month, day])
            }
            _ => None,
        })
    }

    fn from_numbers(numbers: &[&str]) -> Option<Self> {
        let (year, month, day) = match *numbers {
            [whole] if whole.len() == 8 => (&whole[..4], &whole[4..6], &whole[6..]),
            [year, month, day] if year.len() == 4 => (year, month, day),
            _ => return None,
        };
        let date =
            jiff::civil::Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?);
        date.ok().map(Self)
    }
}

fn digit_runs(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_ascii_digit()).filter(|run| !run.is_empty())
}

impl FromStr for Date {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers: Vec<_> = digit_runs(text).collect();
        let date = Self::from_numbers(&numbers).filter(|_| !text.contains(char::is_alphabetic));
        date.ok_or_else(|| {
            Error::invalid(format!("{text:?} is no date like 19790101 or 1979-01-01"))
        })
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
