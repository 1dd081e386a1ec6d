//! Which days of a series are missing. Every format and every command gets its answer here.
//!
//! A channel lacks a day if no file holds it, if the day has no valid cell, or if an outage took
//! much of it. The three cases are then alike: the day isn't among [`Series::dates`], no clip spans
//! it, and `interpolate` can fill it. Only a day's values tell the last two, so days are judged
//! when a series is first asked for its dates, and only those within its range.

use std::num::NonZero;
use std::ops::RangeInclusive;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::formats::POLE_HOLE;
use super::source::{SAMPLED_DAYS, Source, spread};
use super::{Date, Series};

/// NSIDC's usual gaps between swaths take up to an eighth of the ocean, and must stay below this.
pub(super) const DEFAULT_MIN_COVERAGE: f32 = 0.8;
const MAX_THREADS: usize = 8;
const DAYS_PER_THREAD: usize = 16;

/// The days of one series.
pub(super) struct Days {
    /// The days that every channel has a file for, or could have interpolated.
    pub listed: Vec<Date>,
    /// Those of them that aren't missing.
    present: OnceLock<Vec<Date>>,
}

impl Days {
    pub fn new(listed: Vec<Date>) -> Self {
        Self { listed, present: OnceLock::new() }
    }
}

/// What is known so far of the files' days. All series that are cut from one record share it.
#[derive(Default)]
pub(super) struct Coverage {
    channels: Vec<ChannelCoverage>,
    min_coverage: f32,
    /// The longest gap that is interpolated, in steps.
    longest_gap: i64,
}

struct ChannelCoverage {
    /// One for each day of the channel's index. `None` is a day that can't be read.
    tallies: Vec<OnceLock<Option<Tally>>>,
    /// The fewest observed cells that a day needs.
    required: OnceLock<usize>,
}

#[derive(Clone, Copy)]
struct Tally {
    /// The valid cells, and the pole hole, whose size depends on the satellite. 0 for a blank day.
    observed: usize,
    has_zeros: bool,
}

impl Coverage {
    pub fn new(sources: &[Source], min_coverage: f32, longest_gap: u32) -> Self {
        let channel = |source: &Source| ChannelCoverage {
            tallies: vec![OnceLock::new(); source.index.dates().len()],
            required: OnceLock::new(),
        };
        let channels = sources.iter().map(channel).collect();
        Self { channels, min_coverage, longest_gap: longest_gap.into() }
    }
}

impl Series {
    /// The days that there are data for. A day that is blank, or nearly so, isn't one of them, so the
    /// first call reads each day of this series once. Narrow a long record with
    /// [`between`](Self::between) before you call it.
    pub fn dates(&self) -> &[Date] {
        self.days.present.get_or_init(|| {
            self.judge_in_parallel();
            self.days.listed.iter().copied().filter(|date| self.has_day(*date)).collect()
        })
    }

    /// The first and the last of [`dates`](Self::dates), found without reading the days between them.
    pub fn span(&self) -> Option<[Date; 2]> {
        let present = || self.days.listed.iter().copied().filter(|date| self.has_day(*date));
        Some([present().next()?, present().next_back()?])
    }

    /// Whether any channel of this day is made from the days around it, and so from a later one.
    pub fn is_interpolated(&self, date: Date) -> bool {
        self.has_day(date)
            && (0..self.sources.len()).any(|channel| !self.is_observed(date, channel))
    }

    /// The number of missing steps, including blank ones before the first date and after the last.
    #[doc(hidden)]
    pub fn missing_steps(&self) -> i64 {
        let ends = self.days.listed.first().zip(self.days.listed.last());
        ends.map_or(0, |(first, last)| {
            self.step.between(*first, *last) + 1 - self.dates().len() as i64
        })
    }

    /// The stretches of missing days, each with the channels that lack it. Blank days before the
    /// first date or after the last are a stretch too.
    pub fn gaps(&self) -> Vec<(RangeInclusive<Date>, Vec<&str>)> {
        let (listed, present) = (&self.days.listed, self.dates());
        let starts = present.iter().map(|date| self.step.after(*date, 1));
        let starts = [listed.first().copied()].into_iter().chain(starts);
        let ends = present.iter().map(|date| self.step.after(*date, -1));
        let ends = ends.chain([listed.last().copied()]);
        let gaps = starts.zip(ends).filter_map(|(start, end)| Some(start?..=end?));
        gaps.filter(|days| !days.is_empty())
            .map(|days| (days.clone(), self.lacking(days)))
            .collect()
    }

    /// The names of the channels that cause a gap.
    fn lacking(&self, gap: RangeInclusive<Date>) -> Vec<&str> {
        let listed = &self.days.listed;
        let from_start = &listed[listed.partition_point(|date| date < gap.start())..];
        let lacks = |channel: &usize| {
            let mut within = from_start.iter().take_while(|date| gap.contains(*date));
            !self.is_observed(*gap.start(), *channel)
                || within.any(|date| self.observed_around(*date, *channel).is_none())
        };
        let channels = (0..self.sources.len()).filter(lacks);
        channels.map(|channel| self.variables[channel].name.as_str()).collect()
    }

    pub(super) fn has_day(&self, date: Date) -> bool {
        (0..self.sources.len()).all(|channel| self.observed_around(date, channel).is_some())
    }

    /// The days that a channel's field is made from: `date` twice if that was observed, or else the
    /// observed days on either side of a gap that is short enough to interpolate.
    pub(super) fn observed_around(&self, date: Date, channel: usize) -> Option<[Date; 2]> {
        if self.is_observed(date, channel) {
            return Some([date; 2]);
        }
        let reach = self.coverage.longest_gap;
        let nearest = |direction: i64| {
            let mut dates = (1..=reach).map_while(|steps| self.step.after(date, direction * steps));
            dates.find(|other| self.is_observed(*other, channel))
        };
        let [before, after] = [nearest(-1)?, nearest(1)?];
        if self.step.between(before, after) - 1 > reach {
            return None;
        }
        Some([before, after])
    }

    /// Whether a file holds this day of a channel, with enough valid cells.
    fn is_observed(&self, date: Date, channel: usize) -> bool {
        let Some(place) = self.sources[channel].index.place_of(date) else { return false };
        // A damaged file is no outage. Its error is reported when the day is used.
        let Some(Tally { observed, .. }) = self.tally(place, date, channel) else { return true };
        observed == self.grid[0] * self.grid[1]
            || (observed > 0 && observed >= self.required_cells(channel))
    }

    fn tally(&self, place: usize, date: Date, channel: usize) -> Option<Tally> {
        *self.coverage.channels[channel].tallies[place].get_or_init(|| {
            let mut cells = vec![0.0; self.grid[0] * self.grid[1]];
            self.read_file_day(date, channel, &mut cells).ok()?;
            let valid = cells.iter().filter(|cell| !cell.is_nan()).count();
            let hole = cells.iter().filter(|cell| cell.to_bits() == POLE_HOLE.to_bits()).count();
            let observed = if valid == 0 { 0 } else { valid + hole };
            Some(Tally { observed, has_zeros: cells.contains(&0.0) })
        })
    }

    /// A share of the cells that the channel usually has. A variable such as thickness or drift exists
    /// only where there is ice, so it has no usual number, and any valid cell is enough.
    fn required_cells(&self, channel: usize) -> usize {
        *self.coverage.channels[channel].required.get_or_init(|| {
            let days = Vec::from_iter(self.sources[channel].index.dates().enumerate());
            let mut sample: Vec<_> = spread(&days, SAMPLED_DAYS)
                .filter_map(|(place, date)| self.tally(place, date, channel))
                .filter(|tally| tally.observed > 0)
                .collect();
            sample.sort_unstable_by_key(|tally| tally.observed);
            let Some(usual) = sample.get(sample.len() / 2).map(|tally| tally.observed) else {
                return 0;
            };
            let covers_the_ocean =
                self.concentration() == Some(channel) && sample.iter().any(|day| day.has_zeros);
            let alike = sample.iter().filter(|day| 100 * day.observed.abs_diff(usual) <= usual);
            if !covers_the_ocean && 2 * alike.count() <= sample.len() {
                return 0;
            }
            (usual as f32 * self.coverage.min_coverage).round() as usize
        })
    }

    /// The threads take neighbouring days, which are usually in the file that is already open.
    fn judge_in_parallel(&self) {
        let listed = &self.days.listed;
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cores.min(MAX_THREADS).min(listed.len() / DAYS_PER_THREAD);
        if threads < 2 || self.sources.is_empty() {
            return;
        }
        let next = AtomicUsize::new(0);
        let judge = || {
            while let Some(date) = listed.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.has_day(*date);
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..threads {
                // Without a thread, the caller judges the days itself.
                drop(std::thread::Builder::new().spawn_scoped(scope, judge));
            }
        });
    }
}
