//! How a model's training data was read, so that other data is read in the same way.

use super::geometry::Geometry;
use super::options::FillMeans;

/// The user's own settings take precedence over all of these.
#[derive(Clone, Default)]
pub(super) struct Reading {
    /// Where the model's cells lie, before and after coarsening. Files of either size that have no
    /// projection are taken to lie there too.
    pub geometries: Vec<Geometry>,
    /// The land mask, with the size of its grid.
    pub land_mask: Option<([usize; 2], Vec<bool>)>,
    pub fill_means: Option<FillMeans>,
    pub min_coverage: Option<f32>,
    /// The first release didn't turn grids upright, took 16-bit GeoTIFFs for thousandths, and counted
    /// flagged cells as 0 in the mean of a block. Its models know only fields that are read so.
    pub is_first_release: bool,
}
