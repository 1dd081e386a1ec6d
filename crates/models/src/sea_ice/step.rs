use serde::{Deserialize, Serialize};

use super::Date;

const EPOCH: Date = Date(jiff::civil::date(1970, 1, 1));

/// What lies between a record's neighbouring fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// A day of our calendar.
    #[default]
    Day,
    /// A day of a calendar that has no 29 February.
    NoLeapDay,
    /// A day of a calendar of twelve months of 30 days. A [`Date`] has no 30 February, so the days
    /// of February and March have that of the same day of the year, which is up to a day away.
    Day360,
    /// A month, which has the date of its first day.
    Month,
}

impl Step {
    /// The steps from `earlier` to `later`.
    pub fn between(self, earlier: Date, later: Date) -> i64 {
        self.number(later) - self.number(earlier)
    }

    /// The date that is `steps` later; `None` beyond the year 9999.
    pub fn after(self, date: Date, steps: i64) -> Option<Date> {
        self.date(self.number(date).checked_add(steps)?)
    }

    /// "day" or "month".
    pub fn unit(self) -> &'static str {
        if self == Self::Month { "month" } else { "day" }
    }

    /// The date of the step that `date` falls in.
    pub(super) fn floor(self, date: Date) -> Date {
        if self == Self::Month { Date(date.0.first_of_month()) } else { date }
    }

    /// Counted from 1970-01-01.
    pub(super) fn number(self, date: Date) -> i64 {
        let (years, months) = (i64::from(date.year() - EPOCH.year()), i64::from(date.month()) - 1);
        let without_leap = i64::from(date.0.day_of_year_no_leap().unwrap_or(59)) - 1;
        match self {
            Self::Day => date.days_since(EPOCH),
            Self::NoLeapDay => 365 * years + without_leap,
            Self::Day360 if months < 3 => 360 * years + without_leap,
            Self::Day360 => 360 * years + 30 * months + i64::from(date.0.day().min(30)) - 1,
            Self::Month => 12 * years + months,
        }
    }

    pub(super) fn date(self, number: i64) -> Option<Date> {
        let split = |in_a_year: i64| {
            let year = number.div_euclid(in_a_year).checked_add(EPOCH.year().into())?;
            Some((i32::try_from(year).ok()?, number.rem_euclid(in_a_year) as u32))
        };
        let without_leap = |year, day: u32| {
            Date::new(year, 1, 1)?
                .0
                .with()
                .day_of_year_no_leap(day as i16 + 1)
                .build()
                .ok()
                .map(Date)
        };
        match self {
            Self::Day => EPOCH.plus(number),
            Self::NoLeapDay => split(365).and_then(|(year, day)| without_leap(year, day)),
            Self::Day360 => match split(360)? {
                (year, day @ ..90) => without_leap(year, day),
                (year, day) => Date::new(year, day / 30 + 1, day % 30 + 1),
            },
            Self::Month => split(12).and_then(|(year, month)| Date::new(year, month + 1, 1)),
        }
    }

    /// CF's name for its calendar.
    pub(super) fn calendar(self) -> &'static str {
        match self {
            Self::Day | Self::Month => "proleptic_gregorian",
            Self::NoLeapDay => "noleap",
            Self::Day360 => "360_day",
        }
    }
}
