//! Which of a variable's axes are its grid and its time, and what becomes of any others.

use netcdf_reader::{NcDimension, NcType, NcVariable};
use nilas_core::{Error, Result, ensure};

use super::Request;
use super::netcdf_time::{is_text, is_time};
use super::netcdf_variable::text;
use super::store::{Store, own_name};
use crate::sea_ice::Step;

/// The most grids that are combined into one.
const MAX_COMBINED: u64 = 10_000;
const TIME_NAMES: [&str; 7] = ["t", "tdim", "day", "days", "date", "dates", "record"];
const MESH_NAMES: [&str; 8] =
    ["nod2", "node", "nodes", "ncells", "cell", "ncol", "elem", "nvertices"];

#[derive(Clone, Copy, PartialEq)]
pub enum Combine {
    Mean,
    Sum,
    /// The first value that isn't flagged.
    First,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Entry(u64),
    Combine(Combine),
    Time(Step),
}

pub struct Axes<'a> {
    pub rows: usize,
    pub columns: usize,
    pub time: Option<usize>,
    /// The variable that has the times.
    pub clock: Option<&'a NcVariable>,
    /// What the user has said that a time axis counts.
    pub step: Option<Step>,
    /// The entry of each axis, other than the grid's, that is read first.
    pub selection: Vec<Option<u64>>,
    pub combined: Vec<(usize, Combine)>,
}

pub fn is_along(variable: &NcVariable, axis: &NcDimension) -> bool {
    let own = match variable.dimensions() {
        [only] => only,
        // An array of characters has a second axis for the letters of each string.
        [first, _] if variable.dtype == NcType::Char => first,
        _ => return false,
    };
    own.name == axis.name && own.size == axis.size
}

/// What the `axes` setting, or a convention that leaves no doubt, makes of an axis.
fn use_of(axis: &NcDimension, variable: &NcVariable, request: &Request) -> Result<Option<Use>> {
    let name = axis.name.to_lowercase();
    for setting in &request.options.axes {
        let refusal = || {
            Error::invalid(format!(
                "an axis is set as NAME=mean, sum, first, days, months or an entry's number from 0, not as {setting}"
            ))
        };
        let (wanted, what) = setting.split_once('=').ok_or_else(refusal)?;
        let chosen = match what.trim().to_lowercase().as_str() {
            "mean" => Use::Combine(Combine::Mean),
            "sum" => Use::Combine(Combine::Sum),
            "first" => Use::Combine(Combine::First),
            "days" => Use::Time(Step::Day),
            "months" => Use::Time(Step::Month),
            number => Use::Entry(number.parse().map_err(|_| refusal())?),
        };
        if wanted.trim().eq_ignore_ascii_case(&name) {
            let fits = !matches!(chosen, Use::Entry(entry) if entry >= axis.size);
            ensure!(
                fits,
                "the axis {} has {} entries, from 0, so it has no {what}",
                axis.name,
                axis.size
            );
            return Ok(Some(chosen));
        }
    }
    let is_by_category =
        ["aicen", "vicen", "vsnon"].contains(&own_name(variable).trim_end_matches("_d"));
    Ok(match name.as_str() {
        // ERA5 has each day under one of its versions, final or preliminary.
        "expver" => Some(Use::Combine(Combine::First)),
        // CICE's thickness categories, of amounts that are each for the whole cell.
        "nc" | "ncat" if is_by_category => Some(Use::Combine(Combine::Sum)),
        _ => None,
    })
}

/// Whether an axis without dates can be nothing but days.
fn counts_days(store: &Store, axis: &NcDimension, request: &Request) -> bool {
    let name = axis.name.to_lowercase();
    let is_named = name.contains("time") || TIME_NAMES.contains(&name.as_str());
    let is_nameless = ["dim", "phony"].iter().any(|start| name.starts_with(start));
    let counter =
        store.variables.iter().find(|other| own_name(other) == axis.name && is_along(other, axis));
    let counts_by_one = counter.is_none_or(|counter| {
        let units = text(counter, "units").to_lowercase();
        (units.is_empty() || units.starts_with("day"))
            && store
                .read_all(counter)
                .is_ok_and(|all| all.windows(2).all(|pair| pair[1] - pair[0] == 1.0))
    });
    (is_named || (is_nameless && request.options.first_date.is_some())) && counts_by_one
}

fn unexplained(name: &str, axis: &NcDimension, has_time: bool) -> Error {
    let axis_name = &axis.name;
    let as_time =
        format!(", or say what it counts with --axis {axis_name}=days or {axis_name}=months");
    Error::invalid(format!(
        "{name} has the axis {axis_name}, of {} entries, which has no dates; pick one with --axis \
         {axis_name}=0, combine them with --axis {axis_name}=mean or {axis_name}=sum{}",
        axis.size,
        if has_time { "" } else { &as_time }
    ))
}

impl<'a> Axes<'a> {
    pub fn of(store: &'a Store, variable: &NcVariable, request: &Request) -> Result<Self> {
        let (all, name) = (variable.dimensions(), own_name(variable));
        let (mut time, mut clock, mut step) = (None, None, None);
        let (mut selection, mut combined, mut rest) =
            (vec![Some(0); all.len()], Vec::new(), Vec::new());
        for (index, axis) in all.iter().enumerate() {
            let clocks = store
                .variables
                .iter()
                .filter(|other| is_along(other, axis) && is_time(store, other));
            let own_clock =
                clocks.max_by_key(|clock| (own_name(clock) == axis.name, !is_text(clock)));
            match use_of(axis, variable, request)? {
                Some(Use::Entry(entry)) => selection[index] = Some(entry),
                Some(Use::Combine(how)) => combined.push((index, how)),
                Some(Use::Time(own)) if time.is_none() => {
                    (time, clock, step) = (Some(index), own_clock, Some(own))
                }
                // A swath has a time for each of its rows, and is named for its rows.
                _ if time.is_none()
                    && own_clock
                        .is_some_and(|clock| all.len() > 2 || own_name(clock) == axis.name) =>
                {
                    (time, clock) = (Some(index), own_clock);
                }
                _ => rest.push(index),
            }
        }
        while rest.len() > 2
            && let Some(flat) = rest.iter().position(|&axis| all[axis].size == 1)
        {
            rest.remove(flat);
        }
        let is_mesh =
            |axis: &&usize| MESH_NAMES.contains(&all[**axis].name.to_lowercase().as_str());
        if let Some(&axis) = rest.iter().find(is_mesh).or(rest.first().filter(|_| rest.len() == 1))
        {
            return Err(Error::invalid(format!(
                "{name} has its cells along one axis, {}, and so no grid; put it on one, as \
                 `cdo remapnn,GRID IN OUT` does",
                all[axis].name
            )));
        }
        if rest.len() == 3 && time.is_none() && counts_days(store, &all[rest[0]], request) {
            time = Some(rest.remove(0));
        }
        let (first, second) = match rest[..] {
            [first, second] => (first, second),
            [extra, _, ..] => return Err(unexplained(name, &all[extra], time.is_some())),
            _ => {
                return Err(Error::invalid(format!(
                    "{name} has the shape {:?}, and so no grid",
                    variable.shape()
                )));
            }
        };
        let count =
            combined.iter().fold(1, |count: u64, &(axis, _)| count.saturating_mul(all[axis].size));
        ensure!(
            (1..=MAX_COMBINED).contains(&count),
            "{name} has {count} grids to combine, and the limit is from 1 to {MAX_COMBINED}"
        );
        (selection[first], selection[second]) = (None, None);
        let is_x = |axis: usize| {
            ["x", "lon"].iter().any(|start| all[axis].name.to_lowercase().starts_with(start))
        };
        let [rows, columns] =
            if is_x(first) && !is_x(second) { [second, first] } else { [first, second] };
        Ok(Self { rows, columns, time, clock, step, selection, combined })
    }
}
