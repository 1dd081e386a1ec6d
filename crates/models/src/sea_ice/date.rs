use std::fmt;
use std::str::FromStr;

use jiff::Span;
use jiff::fmt::strtime::{self, BrokenDownTime};
use nilas_core::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// A day of the calendar. It is parsed from any spelling that can't be misread.
///
/// ```
/// use nilas_models::Date;
///
/// for text in ["19790102", "1979-01-02", "1979/1/2", "2 Jan 1979", "1979-01-02T00:00:00Z"] {
///     assert_eq!(text.parse::<Date>()?.to_string(), "1979-01-02");
/// }
/// assert!("1979-02-30".parse::<Date>().is_err() && "01/02/1979".parse::<Date>().is_err());
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub struct Date(pub(super) jiff::civil::Date);

/// A run of digits or of letters, and the marks before it.
#[derive(Clone, Copy)]
struct Word<'a> {
    marks: &'a str,
    text: &'a str,
}

fn words(mut rest: &str) -> Vec<Word<'_>> {
    let mut words = Vec::with_capacity(16);
    while let Some(start) = rest.bytes().position(|byte| byte.is_ascii_alphanumeric()) {
        let (marks, after) = rest.split_at(start);
        let is_number = after.as_bytes()[0].is_ascii_digit();
        let len = after
            .bytes()
            .take_while(|byte| byte.is_ascii_alphanumeric() && byte.is_ascii_digit() == is_number)
            .count();
        words.push(Word { marks, text: &after[..len] });
        rest = &after[len..];
    }
    words
}

impl Date {
    /// `None` if the calendar has no such day.
    pub fn new(year: i32, month: u32, day: u32) -> Option<Self> {
        jiff::civil::Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?)
            .ok()
            .map(Self)
    }

    /// The days from `earlier` to this one.
    pub fn days_since(self, earlier: Self) -> i64 {
        self.0.duration_since(earlier.0).as_hours() / 24
    }

    /// The day that is `days` later; `None` beyond the year 9999.
    pub fn plus(self, days: i64) -> Option<Self> {
        self.0.checked_add(Span::new().try_days(days).ok()?).ok().map(Self)
    }

    /// Its year.
    pub fn year(self) -> i32 {
        self.0.year().into()
    }

    /// From 1 to 12.
    pub fn month(self) -> u32 {
        self.0.month() as u32
    }

    /// From 1 to 366.
    pub fn day_of_year(self) -> u32 {
        self.0.day_of_year() as u32
    }

    /// In a path, a year beyond these is some other number.
    fn is_in_record(self) -> bool {
        (1800..2400).contains(&self.0.year())
    }

    /// The dates in a file's name or path, in order.
    pub(super) fn all_in(name: &str) -> Vec<Self> {
        let words = words(name);
        let mut dates = Vec::new();
        let mut next = 0;
        while next < words.len() {
            let found = Self::starting(&words[next..]).filter(|(date, _)| date.is_in_record());
            dates.extend(found.map(|(date, _)| date));
            next += found.map_or(1, |(_, len)| len);
        }
        dates
    }

    /// For a name with a number of six digits: the month, if the first such spells one, as 197811 does.
    pub(super) fn month_in(name: &str) -> Option<Option<Self>> {
        let numbers = words(name).into_iter().filter(|word| word.text.len() == 6);
        let number: u32 = numbers.filter_map(|word| word.text.parse().ok()).next()?;
        Some(Self::new(number as i32 / 100, number % 100, 1).filter(|date| date.is_in_record()))
    }

    /// The date that `words` start with, and how many of them it takes.
    fn starting(words: &[Word]) -> Option<(Self, usize)> {
        let number = |text: &str, lens: std::ops::RangeInclusive<usize>| {
            text.parse::<u32>().ok().filter(|_| lens.contains(&text.len()))
        };
        let named = |text: &str| {
            let is_it = |month: &&str| {
                text.len() >= 3
                    && month.get(..text.len()).is_some_and(|start| start.eq_ignore_ascii_case(text))
            };
            MONTHS.iter().position(is_it).map(|index| index as u32 + 1)
        };
        let date = |year, month: Option<u32>, day| {
            Self::new(number(year, 4..=4)? as i32, month?, number(day, 1..=2)?)
        };
        let labels = |word: &Word, label: &str| {
            [label, &label[..1]].iter().any(|label| word.text.eq_ignore_ascii_case(label))
        };
        let first = words.first()?.text;
        match (first.len(), words) {
            // An hour, and perhaps minutes and seconds, may follow.
            (8 | 10 | 12 | 14, _)
                if let Some(date) =
                    date(&first[..4], number(&first[4..6], 2..=2), &first[6..8]) =>
            {
                Some((date, 1))
            }
            (7, _) if let Some(day) = number(&first[4..], 3..=3) => {
                let year = number(&first[..4], 4..=4)? as i32;
                Self::new(year, 1, 1)?
                    .plus(i64::from(day) - 1)
                    .filter(|date| i32::from(date.0.year()) == year)
                    .map(|date| (date, 1))
            }
            // NEMO's y2015m03d01, or year=2015/month=03/day=01.
            (4, [_, m, month, d, day, ..]) if labels(m, "month") && labels(d, "day") => {
                date(first, number(month.text, 1..=2), day.text).map(|date| (date, 5))
            }
            (_, [_, second, third, ..]) if second.marks.len() <= 3 && third.marks.len() <= 3 => {
                let second = second.text;
                let third = third.text;
                let spellings = date(first, number(second, 1..=2).or(named(second)), third)
                    .or(date(third, named(second), first))
                    .or(date(third, named(first), second));
                spellings.map(|date| (date, 3))
            }
            _ => None,
        }
    }
}

/// A spelling of dates, in strftime's notation.
#[derive(Clone, Copy)]
pub struct DatePattern<'a>(&'a str);

impl<'a> DatePattern<'a> {
    pub fn new(text: &'a str) -> Result<Self> {
        let pattern = Self(text);
        let sample = jiff::civil::date(2015, 12, 31);
        let spelt = strtime::format(text, sample.at(0, 0, 0, 0)).unwrap_or_default();
        ensure!(
            pattern
                .last_in(&spelt)
                .is_some_and(|date| [sample, sample.first_of_month()].contains(&date.0)),
            "the date_pattern {text:?} spells no whole date or month, as %d%m%Y, %Y/%j or %Y-%m does"
        );
        Ok(pattern)
    }

    pub fn is_monthly(self) -> bool {
        let spelt = strtime::format(self.0, jiff::civil::date(2015, 12, 31).at(0, 0, 0, 0));
        self.last_in(&spelt.unwrap_or_default()).is_some_and(|date| date.0.day() == 1)
    }

    /// The last date of this spelling in a path. None starts or ends inside a number.
    pub fn last_in(self, path: &str) -> Option<Date> {
        let path = path.replace('\\', "/").into_bytes();
        let is_digit = |place: usize| path.get(place).is_some_and(u8::is_ascii_digit);
        let splits = |place: usize| place > 0 && is_digit(place - 1) && is_digit(place);
        (0..path.len()).rev().filter(|&start| !splits(start)).find_map(|start| {
            let (time, len) = BrokenDownTime::parse_prefix(self.0, &path[start..]).ok()?;
            let month = || {
                jiff::civil::Date::new(time.year()?, time.month()?, 1)
                    .ok()
                    .filter(|_| time.day().is_none())
            };
            Some(Date(time.to_date().ok().or_else(month)?))
                .filter(|date| date.is_in_record() && !splits(start + len))
        })
    }
}

impl FromStr for Date {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = words(text);
        // Nothing but a time of day may follow.
        let is_time =
            |rest: &[Word]| rest.is_empty() || rest.iter().take(3).any(|word| word.marks == ":");
        let date = Self::starting(&words)
            .filter(|(_, len)| is_time(&words[*len..]) && words[0].text.len() != 7);
        date.map(|(date, _)| date).ok_or_else(|| {
            Error::invalid(format!("{text:?} is no date like 19790101 or 1979-01-01"))
        })
    }
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a date like 19790101 or 1979-01-01")]
enum Written {
    Text(String),
    Number(u64),
}

impl TryFrom<Written> for Date {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        match written {
            Written::Text(text) => text.parse(),
            Written::Number(number) => number.to_string().parse(),
        }
    }
}

impl From<Date> for String {
    fn from(date: Date) -> Self {
        date.to_string()
    }
}
