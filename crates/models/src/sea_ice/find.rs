//! From a folder tree, or a list of paths, to files and the dates in their names.

use std::path::{Component, Path, PathBuf};

use nilas_core::{Error, Result, files};
use walkdir::WalkDir;

use super::date::{Date, DatePattern};
use super::formats::Format;
use super::names::Wildcard;

pub struct Found {
    pub path: PathBuf,
    /// The date of the user's pattern, or the first in its name, or else one in its folders' names.
    pub date: Option<Date>,
    /// If its name has a number of six digits: the month that this spells, if any.
    pub month: Option<Option<Date>>,
}

/// What the user has said of the files' names.
#[derive(Clone, Copy)]
pub struct Patterns<'a> {
    pub file: Option<&'a str>,
    pub date: Option<DatePattern<'a>>,
}

impl Patterns<'_> {
    /// `shown` is the part of the path that may be searched for a date.
    pub fn dated(self, path: PathBuf, shown: &str) -> Found {
        let name = shown.rsplit(['/', '\\']).next().unwrap_or(shown);
        let date = (self.date.and_then(|pattern| pattern.last_in(shown)))
            .or_else(|| Date::all_in(name).first().copied())
            .or_else(|| Date::all_in(shown).pop())
            .or_else(|| date_by_folders(shown));
        Found { path, date, month: Date::month_in(name) }
    }

    /// What the paths of the wanted files fit.
    fn wanted(self) -> Result<Wildcard> {
        Wildcard::new(&format!("*{}*", self.file.unwrap_or_default()))
    }
}

/// For paths such as `2015/03_Mar/day11.npy`, whose last three parts have one number each.
fn date_by_folders(shown: &str) -> Option<Date> {
    let mut parts = shown.rsplit(['/', '\\']);
    let mut number = |digits: usize| {
        let number = parts.next()?.trim_matches(|letter: char| !letter.is_ascii_digit());
        number.parse::<u32>().ok().filter(|_| number.len() == digits)
    };
    let day = number(2)?;
    let month = number(2)?;
    let year = number(4)?;
    Date::new(year as i32, month, day)
}

pub fn is_hidden(name: &std::ffi::OsStr) -> bool {
    // The second is what a Synology server leaves in each folder.
    name.as_encoded_bytes().starts_with(b".") || name == "@eaDir"
}

/// The files of a known format. Others are strays.
pub fn in_folder(root: &Path, patterns: Patterns) -> Result<Vec<Found>> {
    let wanted = patterns.wanted()?;
    let mut found = Vec::new();
    let entries = WalkDir::new(root).follow_links(true).into_iter();
    for entry in entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.file_name())) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_dir() => continue,
            Ok(entry) => entry.into_path(),
            Err(cause) if cause.loop_ancestor().is_some() => continue,
            // A link that leads nowhere matters only if it is a day's, and is then reported as that.
            Err(cause) => {
                match cause.path().filter(|path| path.is_symlink() || path.ends_with("lost+found"))
                {
                    Some(path) if cause.depth() > 0 => path.to_owned(),
                    _ => return Err(Error::reading(root, cause)),
                }
            }
        };
        let shown = path.strip_prefix(root).unwrap_or(&path).to_string_lossy().into_owned();
        // The Sea Ice Index has a map of the extent beside each of the concentration.
        let is_data =
            |format| format != Format::GeoTiff || !shown.to_lowercase().contains("_extent_");
        if Format::by_name(&path).is_some_and(is_data) && wanted.matches(&shown) {
            found.push(patterns.dated(path, &shown));
        }
    }
    Ok(found)
}

/// One file or folder a line. A relative one starts at the list's folder, or else at the working directory.
pub fn in_list(list: &Path, patterns: Patterns) -> Result<Vec<Found>> {
    let text = files::read_text(list);
    let text = text.map_err(|error| {
        error.context(format!("{} is no sea-ice file, and no list of paths", list.display()))
    })?;
    let folder = list.parent().unwrap_or(Path::new(""));
    let wanted = patterns.wanted()?;
    let mut found = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let line =
            line.trim_matches(|letter: char| letter.is_whitespace() || "\"'“”‘’,".contains(letter));
        if line.is_empty() || line.starts_with('#') || !wanted.matches(line) {
            continue;
        }
        // A table's heading.
        if number == 1
            && !folder.join(line).is_dir()
            && !line.contains(|letter: char| letter.is_ascii_digit() || "./\\".contains(letter))
        {
            continue;
        }
        let fault =
            |what: &str| Error::reading(list, format!("line {number} names {line}, {what}"));
        let day =
            patterns.dated(locate(line, folder).ok_or_else(|| fault("which doesn't exist"))?, line);
        if day.path.is_dir() && Format::of(&day.path).is_none() {
            found.extend(in_folder(&day.path, patterns)?);
            continue;
        }
        if day.date.or(day.month.flatten()).is_none()
            && Format::of(&day.path) != Some(Format::NetCdf)
        {
            return Err(fault(
                "which has no date in its name that can't be misread; give a --date_pattern",
            ));
        }
        found.push(day);
    }
    Ok(found)
}

fn locate(line: &str, folder: &Path) -> Option<PathBuf> {
    Some(folder.join(line)).filter(|path| path.exists()).or_else(|| {
        let line = line.replace('\\', "/");
        let home = line.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let places: Vec<_> = [folder.join(&line), line.into()].into_iter().chain(home).collect();
        places
            .iter()
            .find(|path| path.exists())
            .cloned()
            .or_else(|| places.iter().find_map(|path| in_any_case(path)))
    })
}

/// The file that a system that ignores letter case would open.
pub fn in_any_case(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::from("."), |folder, part| match part {
        Component::Normal(name) if !folder.join(name).exists() => {
            let mut alike = folder
                .read_dir()
                .ok()?
                .flatten()
                .filter(|entry| entry.file_name().eq_ignore_ascii_case(name));
            alike.next().filter(|_| alike.next().is_none()).map(|entry| entry.path())
        }
        part => Some(folder.join(part)),
    })
}

/// Dates files by the months in their names, as in `nt_197811_n07_v1.1_n.bin`, and tells whether it
/// has. Six digits can also be a day, so all names must then spell a month, and none a day.
pub fn date_by_months(found: &mut [Found]) -> bool {
    let has_own_dates =
        |file: &Found| matches!(Format::by_name(&file.path), Some(Format::NetCdf | Format::Piomas));
    let months: Option<Vec<_>> =
        found.iter().filter(|file| !has_own_dates(file)).filter_map(|file| file.month).collect();
    let is_monthly = months.is_some_and(|months| !months.is_empty())
        && found.iter().all(|file| file.date.is_none());
    for file in found.iter_mut().filter(|file| is_monthly && !has_own_dates(file)) {
        file.date = file.month.flatten();
    }
    is_monthly
}
