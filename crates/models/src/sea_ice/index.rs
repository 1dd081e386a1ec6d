//! Which file holds each day of one source. Few files are opened to learn that.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use nilas_core::internal::warn;
use nilas_core::{Error, Result, ensure};

use super::date::DatePattern;
use super::find::{self, Found, Patterns};
use super::formats::{Format, Header, Reader, Request};
use super::{Date, Step};

/// How many files have their headers checked at once, beside any of an odd length. The rest are
/// checked when they are read.
const CHECKED: usize = 32;
/// Where the days of a file that has no dates are put.
pub(super) const NOMINAL_START: Date = Date(jiff::civil::date(1, 1, 1));

/// Where a date's field is: the mean of some frames of a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    date: Date,
    file: u32,
    frame: u32,
    frames: u32,
}

pub(super) struct Index {
    /// In the order of their dates.
    days: Vec<Entry>,
    files: Vec<PathBuf>,
    request: Request,
    pub step: Step,
    /// The first file's.
    pub header: Header,
    /// The variables that each frame holds.
    pub layers: usize,
    pub is_plain_f32: bool,
    /// A file of many days stays open.
    latest: Mutex<Option<(u32, Arc<Reader>)>>,
}

impl Index {
    /// `paths` are the parts of one record.
    pub fn open(paths: &[PathBuf], request: Request) -> Result<Self> {
        let (path, options) = (&paths[0], &request.options);
        let patterns = Patterns {
            file: options.file_pattern.as_deref(),
            date: options.date_pattern.as_deref().map(DatePattern::new).transpose()?,
        };
        let mut found = Vec::new();
        for path in paths {
            let kind = path.metadata().map_err(|cause| Error::reading(path, cause))?;
            ensure!(
                kind.is_dir() || kind.is_file(),
                "{} is neither a file nor a folder",
                path.display()
            );
            found.extend(
                match Format::of(path).filter(|format| kind.is_file() || *format == Format::NetCdf)
                {
                    None if kind.is_dir() => find::in_folder(path, patterns)?,
                    None => find::in_list(path, patterns)?,
                    Some(_) => vec![patterns.dated(
                        path.clone(),
                        &path.file_name().unwrap_or_default().to_string_lossy(),
                    )],
                },
            );
        }
        let is_lone = matches!(&found[..], [only] if only.path == *path);
        // A lone array that is named for a month may hold that month's days.
        let may_be_month = !is_lone || Format::of(path) == Some(Format::Binary);
        let is_monthly = patterns.date.is_some_and(DatePattern::is_monthly)
            || (may_be_month && find::date_by_months(&mut found));
        if is_lone {
            return Self::of_files(found, is_monthly, request.clone());
        }
        found.sort_unstable_by(|a, b| {
            a.date.cmp(&b.date).then_with(|| a.path.as_os_str().cmp(b.path.as_os_str()))
        });
        found.dedup_by(|a, b| {
            a.date == b.date && (a.path == b.path || is_same_file(&a.path, &b.path))
        });
        // Beside daily files, one without a date is a stray unless it holds several days.
        let has_daily = found.last().is_some_and(|file| file.date.is_some());
        let is_data = |path: &Path| match Reader::open(path, &request) {
            Ok(file) => file.header.dates.is_some_and(|dates| !has_daily || dates.len() > 1),
            Err(_) => !has_daily,
        };
        let example = found.first().map(|file| file.path.clone());
        found.retain(|file| {
            file.date.is_some()
                || (matches!(Format::of(&file.path), Some(Format::NetCdf | Format::Piomas))
                    && is_data(&file.path))
        });
        match found.is_empty() {
            true => Err(no_days(path, patterns, example)),
            false => Self::of_files(found, is_monthly, request.clone()),
        }
        .map_err(|error| name_variables(path, error))
    }

    fn of_files(found: Vec<Found>, is_monthly: bool, request: Request) -> Result<Self> {
        let first = Reader::open(&found[0].path, &request)?;
        let step = if is_monthly { Step::Month } else { first.header.step };
        ensure!(
            !is_monthly
                || first.header.dates.is_some()
                || first.header.stack.first().is_none_or(|&frames| frames == 1)
                || first.header.step == Step::Month,
            "{} is named for a month and holds {} grids, which may be days or variables; put its first day in its name",
            found[0].path.display(),
            first.header.planes()
        );
        let gap =
            found.windows(2).filter_map(|pair| Some(pair[1].date?.days_since(pair[0].date?))).min();
        let layers = match first.header.stack[..] {
            [_, layers] => layers,
            // A stack too high to be the days up to the next file is one day's variables.
            [layers]
                if Format::of(&found[0].path) == Some(Format::Npy)
                    && gap.is_some_and(|gap| gap < layers as i64) =>
            {
                layers
            }
            _ => 1,
        };
        let header = first.header.clone();
        if let Some(notice) = header.notice {
            warn(format!("{} {notice}", found[0].path.display()));
        }
        let is_plain_f32 = first.is_plain_f32();
        let files = found.iter().map(|file| file.path.clone()).collect();
        let mut index = Self {
            days: Vec::new(),
            files,
            request,
            step,
            header,
            layers,
            is_plain_f32,
            latest: Mutex::default(),
        };

        // Files are taken at their names for as long as those that are opened bear theirs out.
        let every = found.len().div_ceil(CHECKED);
        let mut trusted_len = None;
        let mut names_are_true = step != Step::Day360;
        for (number, file) in found.iter().enumerate() {
            let len =
                file.path.metadata().map_err(|cause| Error::reading(&file.path, cause))?.len();
            let is_packed =
                matches!(Format::by_name(&file.path), Some(Format::NetCdf | Format::GeoTiff));
            let is_usual = trusted_len.is_some_and(|usual| {
                len == usual || (is_packed && len > usual / 2 && len < 2 * usual)
            });
            match file.date.filter(|_| {
                names_are_true
                    && is_usual
                    && !number.is_multiple_of(every)
                    && number + 1 < found.len()
            }) {
                Some(date) => {
                    index.days.push(Entry { date, file: number as u32, frame: 0, frames: 1 })
                }
                None => {
                    let header = index.checked(number)?.header;
                    let dates = index.dates_of(file, &header, found.len() == 1)?;
                    match file.date {
                        Some(date) if dates == [date] => trusted_len = Some(len),
                        Some(date)
                            if dates.len() == 1 && trusted_len.is_some() && names_are_true =>
                        {
                            return Err(misnamed(&file.path, date, dates[0]));
                        }
                        Some(_) if dates.len() == 1 => names_are_true = false,
                        _ => {}
                    }
                    let mut frame = 0;
                    for same in dates.chunk_by(|a, b| a == b) {
                        let frames = same.len() as u32;
                        index.days.push(Entry {
                            date: same[0],
                            file: number as u32,
                            frame,
                            frames,
                        });
                        frame += frames;
                    }
                }
            }
        }
        index.days.sort_unstable();
        index.drop_partial_days();
        index.find_step();
        match index.days.windows(2).find(|pair| pair[0].date == pair[1].date) {
            None => Ok(index),
            Some(&[Entry { date, file: first, .. }, Entry { file: second, .. }])
                if first != second =>
            {
                let [first, second] =
                    [first, second].map(|file| index.files[file as usize].display());
                Err(Error::invalid(format!(
                    "two files hold {date}: {first} and {second}; keep one with --file_pattern"
                )))
            }
            Some(pair) => Err(Error::reading(
                &index.files[pair[0].file as usize],
                format!("it holds {} more than once, in different places", pair[0].date),
            )),
        }
    }

    /// A mean of some of a day's hours would lean towards its day or its night.
    fn drop_partial_days(&mut self) {
        let mut counts: Vec<_> = self.days.iter().map(|day| day.frames).collect();
        counts.sort_unstable();
        let usual = counts.get(counts.len() / 2).copied().unwrap_or(1);
        if let Some(first) = self.days.iter().find(|day| day.frames < usual) {
            warn(format!(
                "{} days have fewer than the usual {usual} times, and are left out; the first is {} in {}",
                counts.partition_point(|&count| count < usual),
                first.date,
                self.files[first.file as usize].display()
            ));
        }
        self.days.retain(|day| day.frames >= usual);
    }

    /// Dates that are never closer than a month, and sometimes that close, are months.
    fn find_step(&mut self) {
        let pairs = || self.days.windows(2).map(|pair| [pair[0].date, pair[1].date]);
        let closest = pairs().map(|[earlier, later]| later.days_since(earlier)).min();
        let are_apart = pairs().all(|[earlier, later]| Step::Month.between(earlier, later) > 0);
        let is_monthly = self.days.len() > 2
            && are_apart
            && closest.is_some_and(|days| (28..=31).contains(&days));
        if is_monthly {
            self.step = Step::Month;
        }
        self.days.iter_mut().for_each(|day| day.date = self.step.floor(day.date));
    }

    fn dates_of(&self, file: &Found, header: &Header, is_alone: bool) -> Result<Vec<Date>> {
        let options = &self.request.options;
        if let Some(dates) = &header.dates {
            return Ok(dates.clone());
        }
        let first = options.first_date.filter(|_| is_alone).or(file.date).unwrap_or(NOMINAL_START);
        let dates: Option<_> = (0..header.planes() / self.layers)
            .map(|frame| self.step.after(first, frame as i64))
            .collect();
        dates.ok_or_else(|| Error::reading(&file.path, "its days run past the year 9999"))
    }

    /// Opens a file, which must be laid out as the first is.
    fn checked(&self, file: usize) -> Result<Reader> {
        let reader = Reader::open(&self.files[file], &self.request)?;
        check_same_grid((&self.files[0], &self.header), (&self.files[file], &reader.header))?;
        let (own, first) = (&reader.header, &self.header);
        ensure!(
            own.step == first.step,
            "{} and {} differ in their calendar, or one is daily and the other monthly",
            self.files[0].display(),
            self.files[file].display()
        );
        let planes = reader.header.planes();
        let layers = self.layers;
        let fits = planes.is_multiple_of(layers)
            && reader.header.stack.get(1).is_none_or(|&own| own == layers);
        ensure!(
            fits,
            "{} has {layers} variables a day, and {} a stack of {:?}",
            self.files[0].display(),
            self.files[file].display(),
            reader.header.stack
        );
        Ok(reader)
    }

    pub fn first_file(&self) -> &Path {
        &self.files[0]
    }

    pub fn dates(&self) -> impl ExactSizeIterator<Item = Date> {
        self.days.iter().map(|day| day.date)
    }

    /// Where a date is among its [`dates`](Self::dates).
    pub fn place_of(&self, date: Date) -> Option<usize> {
        self.days.binary_search_by_key(&date, |day| day.date).ok()
    }

    fn entry(&self, date: Date) -> Result<Entry> {
        let place = self.place_of(date);
        Ok(self.days[place.ok_or_else(|| Error::invalid(format!("no file holds {date}")))?])
    }

    /// Reads the day's first frame of another variable, which must be laid out as its own is.
    pub fn read_other_variable(&self, name: &str, date: Date, cells: &mut [f32]) -> Result<()> {
        let Entry { file, frame, .. } = self.entry(date)?;
        let path = self.files[file as usize].as_path();
        let reader =
            Reader::open(path, &Request { variable: Some(name.into()), ..self.request.clone() })?;
        ensure!(
            reader.header.name != self.header.name && reader.header.planes() > frame as usize,
            "{} has no {name} of {date}",
            path.display()
        );
        check_same_grid((self.first_file(), &self.header), (path, &reader.header))?;
        reader.read(frame as usize, cells)
    }

    /// Reads a day that it has.
    pub fn read(&self, date: Date, layer: usize, cells: &mut [f32]) -> Result<()> {
        let Entry { file, frame, frames, .. } = self.entry(date)?;
        let latest = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = latest().clone().filter(|(kept, _)| *kept == file);
        let reader = kept
            .map_or_else(|| self.checked(file as usize).map(Arc::new), |(_, reader)| Ok(reader))?;
        if reader.header.planes() > 1 {
            *latest() = Some((file, Arc::clone(&reader)));
        }
        if let Some(held) = reader
            .header
            .dates
            .as_ref()
            .and_then(|dates| dates.get(frame as usize))
            .filter(|held| self.step.floor(**held) != date)
        {
            return Err(misnamed(&self.files[file as usize], date, *held));
        }
        let read = |frame: u32, cells: &mut [f32]| {
            reader.read(frame as usize * self.layers + layer, cells)
        };
        read(frame, cells)?;
        if frames > 1 {
            let mut later = vec![0.0; cells.len()];
            for frame in frame + 1..frame + frames {
                read(frame, &mut later)?;
                cells.iter_mut().zip(&later).for_each(|(sum, later)| *sum += later);
            }
            cells.iter_mut().for_each(|sum| *sum /= frames as f32);
        }
        Ok(())
    }
}

fn no_days(folder: &Path, patterns: Patterns, undated: Option<PathBuf>) -> Error {
    let fitting = patterns.file.map(|pattern| format!(" that fit the file_pattern {pattern}"));
    let undated = undated.map(|path| {
        format!(
            "; if {} is one, give a --date_pattern that fits it, such as %d%m%Y",
            path.display()
        )
    });
    Error::invalid(format!(
        "{} holds no daily sea-ice files{}, such as nt_20150101_f17_nrt_n.bin{}; to read a list or a file of many days, name that file",
        folder.display(),
        fitting.unwrap_or_default(),
        undated.unwrap_or_default()
    ))
}

fn misnamed(path: &Path, named: Date, held: Date) -> Error {
    Error::reading(path, format!("its name says {named}, and its time {held}"))
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    first
        .canonicalize()
        .is_ok_and(|first| second.canonicalize().is_ok_and(|second| first == second))
}

pub(super) fn check_same_grid(first: (&Path, &Header), second: (&Path, &Header)) -> Result<()> {
    let [rows, columns] = first.1.grid;
    let [other_rows, other_columns] = second.1.grid;
    let names = [first.0.display(), second.0.display()];
    let remedy = "keep to one with --file_pattern or --variable";
    ensure!(
        first.1.grid == second.1.grid,
        "the grids differ: {} has {rows} × {columns}, and {} has {other_rows} × {other_columns}; {remedy}",
        names[0],
        names[1]
    );
    match first.1.geometry.difference(&second.1.geometry) {
        None => Ok(()),
        Some(difference) => Err(Error::invalid(format!(
            "the grids of {} and {} differ: {difference}; {remedy}",
            names[0], names[1]
        ))),
    }
}

/// Where a folder can't be one variable, and has several folders or lists in it, says so.
fn name_variables(folder: &Path, error: Error) -> Error {
    let inside = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| !find::is_hidden(&entry.file_name()));
    let name = |entry: std::fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() {
            Some(name)
        } else {
            name.strip_suffix(".txt").map(str::to_owned)
        }
    };
    let names: BTreeSet<_> = inside
        .filter_map(name)
        .filter(|name| !name.starts_with(|letter: char| letter.is_ascii_digit()))
        .collect();
    match names.len() > 1
        && ["two files", "holds no daily"].iter().any(|words| error.to_string().contains(words))
    {
        true => Error::invalid(format!(
            "{error}. If it holds several variables, name them in order: --variable {}",
            Vec::from_iter(names).join(",")
        )),
        false => error,
    }
}
