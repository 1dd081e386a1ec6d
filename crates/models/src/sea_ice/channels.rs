//! From paths and variables to channels on one grid.

use std::path::PathBuf;
use std::sync::Arc;

use nilas_core::{Error, Result, ensure};

use super::find::in_any_case;
use super::formats::Request;
use super::geometry::{Geometry, Turn};
use super::index::{Index, check_same_grid};
use super::projection::Projection;
use super::reading::Reading;
use super::regrid::{Regrid, vector_part};
use super::source::{Regridding, Source};
use super::{DataOptions, Step, Variable};

/// A bound on what a header can make a clip allocate.
const MAX_CHANNELS: usize = 256;

pub(super) struct Channels {
    pub sources: Vec<Source>,
    pub variables: Vec<Variable>,
    pub grid: [usize; 2],
    pub geometry: Geometry,
    /// How the files that have coordinates were turned.
    pub turn: Turn,
    pub step: Step,
}

/// The parts of a channel's record, and its variable if that is a NetCDF file's.
type Wanted = (Vec<PathBuf>, Option<String>);

impl Channels {
    pub fn open(paths: &[PathBuf], options: &DataOptions, reading: &Reading) -> Result<Self> {
        let wanted = wanted(paths, options)?;
        let open = |parts: &[PathBuf], variable: Option<String>| {
            let is_first_release = reading.is_first_release;
            Index::open(parts, Request { variable, options: options.clone(), is_first_release })
        };
        let indices =
            wanted.iter().map(|(parts, variable)| open(parts, variable.clone()).map(Arc::new));
        let indices = indices.collect::<Result<Vec<_>>>()?;

        let is_global =
            |index: &Index| index.header.geometry.projection == Some(Projection::LatitudeLongitude);
        let on_grid = || indices.iter().filter(|index| !is_global(index));
        let main = (on_grid().find(|index| index.header.geometry.polar().is_some()))
            .or(on_grid().find(|index| index.header.geometry.is_known()))
            .or(on_grid().next())
            .unwrap_or(&indices[0]);
        // A grid without coordinates that has the size of one with them is that one.
        let main = indices
            .iter()
            .find(|index| {
                index.header.geometry.is_known()
                    && !main.header.geometry.is_known()
                    && index.header.grid == main.header.grid
            })
            .unwrap_or(main);
        let (grid, turn) = (main.header.grid, main.header.turn);
        let geometry = match &options.grid {
            Some(name) => named_grid(name, main)?,
            None => remembered_grid(reading, main).unwrap_or(&main.header.geometry).clone(),
        };

        let mut channels = Self {
            sources: Vec::new(),
            variables: Vec::new(),
            grid,
            geometry,
            turn,
            step: common_step(&indices)?,
        };
        for (index, (parts, variable)) in indices.iter().zip(&wanted) {
            let path = &parts[0];
            ensure!(
                channels.sources.len() + index.layers <= MAX_CHANNELS,
                "{} gives more than {MAX_CHANNELS} channels",
                path.display()
            );
            let variable = variable.clone().filter(|_| index.header.name.is_none());
            ensure!(
                variable.is_none() || (paths.len() > 1 && !options.concatenate),
                "{} has no folder, list or NetCDF variable named {}",
                path.display(),
                variable.unwrap_or_default()
            );
            let stem = std::path::absolute(path)?
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned();
            let name = index.header.name.clone().or(variable).unwrap_or(stem);
            let mut regrid = None;
            if is_global(index) && channels.geometry.polar().is_some() {
                let outcome =
                    regridding(index, &channels.geometry, |partner| open(parts, Some(partner)));
                regrid = Some(outcome.map_err(|cause| Error::reading(index.first_file(), cause))?);
            } else {
                let hint = "to regrid latitudes and longitudes, the ice data needs a projection, which --grid can give";
                let outcome = check_same_grid(
                    (main.first_file(), &main.header),
                    (index.first_file(), &index.header),
                );
                outcome
                    .map_err(|error| if is_global(index) { error.context(hint) } else { error })?;
            }
            for layer in 0..index.layers {
                let name = if index.layers > 1 { format!("{name}[{layer}]") } else { name.clone() };
                let units = Some(index.header.units.clone()).filter(|units| !units.is_empty());
                channels.variables.push(Variable { name, range: None, full_cover: None, units });
                let turn = if index.header.geometry.is_known() { Turn::default() } else { turn };
                channels.sources.push(Source {
                    index: Arc::clone(index),
                    layer,
                    turn,
                    regrid: regrid.take(),
                });
            }
        }
        Ok(channels)
    }
}

/// The model's own grid, for files that have its size and don't name a projection.
fn remembered_grid<'a>(reading: &'a Reading, main: &Index) -> Option<&'a Geometry> {
    let own = &main.header.geometry;
    reading.geometries.iter().find(|known| {
        own.projection.is_none()
            && known.projection.is_some()
            && [known.rows.len(), known.columns.len()] == main.header.grid
            && known.difference(own).is_none()
    })
}

fn named_grid(name: &str, main: &Index) -> Result<Geometry> {
    let named = Geometry::named(name, main.header.grid)?;
    match named.difference(&main.header.geometry) {
        None => Ok(named),
        Some(difference) => Err(Error::invalid(format!(
            "the grid {name} isn't that of {}: {difference}",
            main.first_file().display()
        ))),
    }
}

fn regridding(
    index: &Index,
    target: &Geometry,
    open: impl Fn(String) -> Result<Index>,
) -> Result<Regridding> {
    let header = &index.header;
    let name = header.name.as_deref().unwrap_or_default();
    let vector = vector_part(name, &header.standard_name).map(|(part, partner)| {
        let purpose = format!(
            "{name} is part of a vector, and turning it onto the ice grid needs {partner} too"
        );
        let partner = open(partner).map_err(|error| error.context(&purpose))?;
        check_same_grid((index.first_file(), header), (partner.first_file(), &partner.header))?;
        ensure!(index.dates().eq(partner.dates()), "{purpose}, on the same days");
        Ok((part, partner))
    });
    Ok(Regridding { weights: Regrid::new(&header.geometry, target)?, vector: vector.transpose()? })
}

/// Real days and those without 29 February have the latter in common.
fn common_step(indices: &[Arc<Index>]) -> Result<Step> {
    indices.iter().try_fold(indices[0].step, |step, index| match (step, index.step) {
        _ if step == index.step => Ok(step),
        (Step::Day | Step::NoLeapDay, Step::Day | Step::NoLeapDay) => Ok(Step::NoLeapDay),
        _ => Err(Error::invalid(format!(
            "{} and {} can't be joined: one is daily and the other monthly, or one has a calendar of 360 days",
            indices[0].first_file().display(),
            index.first_file().display()
        ))),
    })
}

fn wanted(paths: &[PathBuf], options: &DataOptions) -> Result<Vec<Wanted>> {
    ensure!(!paths.is_empty(), "no data was given");
    let records: Vec<_> = paths.chunks(if options.concatenate { paths.len() } else { 1 }).collect();
    let names = &options.variables;
    ensure!(
        records.len() == 1 || names.is_empty() || names.len() == records.len(),
        "{} paths of data need as many variables, or none, and there are {}",
        records.len(),
        names.len()
    );
    let channel = |number: usize| {
        let parts = records[number.min(records.len() - 1)];
        let Some(name) = names.get(number).map(|name| name.trim()).filter(|name| !name.is_empty())
        else {
            return (parts.to_vec(), None);
        };
        let inside = |path: &PathBuf| {
            let endings = ["", ".txt", "_path.txt", "_paths.txt", ".npy", ".nc"];
            // A Zarr store's folders are its variables.
            let is_folder = path.is_dir() && super::formats::Format::of(path).is_none();
            endings
                .iter()
                .filter(|_| is_folder)
                .find_map(|ending| in_any_case(&path.join(format!("{name}{ending}"))))
        };
        let insides: Option<_> = parts.iter().map(inside).collect();
        insides.map_or((parts.to_vec(), Some(name.to_owned())), |insides| (insides, None))
    };
    Ok((0..records.len().max(names.len())).map(channel).collect())
}
