//! NetCDF, HDF5 and Zarr, as one list of variables. One within a group is named by its path.

use std::path::Path;
use std::sync::Arc;

use netcdf_reader::{
    FileStorage, NcFile, NcGroup, NcOpenOptions, NcSliceInfo, NcSliceInfoElem, NcVariable,
};
use nilas_core::{Error, Result};

use super::MAX_SIDE;
use super::zarr::{self, Zarr};

pub struct Store {
    pub variables: Vec<NcVariable>,
    body: Body,
}

enum Body {
    NetCdf(Box<NcFile>),
    Zarr(Zarr),
}

/// For each axis, one of its entries, or `None` for all.
pub type Selection = [Option<u64>];

fn damaged(cause: impl std::fmt::Display) -> Error {
    let fault = match cause.to_string().contains("unsupported filter:") {
        true => "its compression is unknown; write it again with deflate (zlib)",
        false => "it is damaged or no NetCDF file",
    };
    Error::invalid(format!("{fault} ({cause})"))
}

/// Its name without its groups.
pub fn own_name(variable: &NcVariable) -> &str {
    variable.name.rsplit('/').next().unwrap_or_default()
}

fn list(group: &NcGroup, prefix: &str, all: &mut Vec<NcVariable>) {
    let with_path =
        |own: &NcVariable| NcVariable { name: format!("{prefix}{}", own.name), ..own.clone() };
    all.extend(group.variables.iter().map(with_path));
    group.groups.iter().for_each(|inner| list(inner, &format!("{prefix}{}/", inner.name), all));
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        if zarr::is_store(path) {
            return Zarr::open(path)
                .map(|(variables, zarr)| Self { variables, body: Body::Zarr(zarr) });
        }
        // Read and not mapped, so that a long file takes no memory and a cut one gives an error.
        let storage = Arc::new(FileStorage::open(path).map_err(damaged)?);
        let options =
            NcOpenOptions { max_read_bytes: 8 * MAX_SIDE * MAX_SIDE, ..NcOpenOptions::default() };
        let file = NcFile::from_storage_with_options(storage, options).map_err(damaged)?;
        let mut variables = Vec::new();
        match file.root_group() {
            Ok(root) => list(root, "", &mut variables),
            // A group that can't be read mustn't keep the variables beside it from being.
            Err(_) => variables.extend_from_slice(file.variables().map_err(damaged)?),
        }
        Ok(Self { variables, body: Body::NetCdf(file.into()) })
    }

    /// The variable that an attribute of `beside` names.
    pub fn named(&self, name: &str, beside: &NcVariable) -> Option<&NcVariable> {
        let group = beside.name.strip_suffix(own_name(beside)).unwrap_or_default();
        let paths = [format!("{group}{name}"), name.trim_start_matches('/').to_owned()];
        paths.iter().find_map(|path| self.variables.iter().find(|variable| variable.name == *path))
    }

    pub fn read_all(&self, variable: &NcVariable) -> Result<Vec<f64>> {
        match &self.body {
            Body::NetCdf(file) => Ok(file
                .read_variable_as_f64(&variable.name)
                .map_err(damaged)?
                .into_iter()
                .collect()),
            Body::Zarr(zarr) => zarr.read(&variable.name, &vec![None; variable.ndim()]),
        }
    }

    /// Reads a variable of strings, or of characters whose last axis holds each string's letters.
    pub fn read_strings(&self, variable: &NcVariable) -> Result<Vec<String>> {
        match &self.body {
            Body::NetCdf(file) => file.read_variable_as_strings(&variable.name).map_err(damaged),
            Body::Zarr(zarr) => zarr.read_strings(&variable.name),
        }
    }

    /// The stored numbers, with the last axis running fastest.
    pub fn read(&self, variable: &NcVariable, selection: &Selection) -> Result<Vec<f64>> {
        let file = match &self.body {
            Body::NetCdf(file) => file,
            Body::Zarr(zarr) => return zarr.read(&variable.name, selection),
        };
        let selections = selection.iter().zip(variable.dimensions()).map(|(entry, axis)| {
            entry.map_or(
                NcSliceInfoElem::Slice { start: 0, end: axis.size, step: 1 },
                NcSliceInfoElem::Index,
            )
        });
        let slice = NcSliceInfo { selections: selections.collect() };
        let stored = file.read_variable_slice_as_f64(&variable.name, &slice).map_err(damaged)?;
        Ok(stored.as_slice().map_or_else(|| stored.iter().copied().collect(), <[f64]>::to_vec))
    }
}
