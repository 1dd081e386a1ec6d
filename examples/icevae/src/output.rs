//! An output's format, which its name decides.

use std::path::Path;

use nilas_trainer::core::{Result, ensure};

fn ends_in(path: &Path, endings: &[&str]) -> bool {
    path.extension()
        .is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

pub fn is_netcdf(path: &Path) -> bool {
    ends_in(path, &["nc", "nc4", "cdf", "netcdf"])
}

/// Refuses the name of a format that isn't written. Any other that isn't NetCDF's gets NumPy's bytes.
pub fn check_ending(path: &Path) -> Result<()> {
    ensure!(
        !ends_in(path, &["tif", "tiff", "zarr", "h5", "grib", "npz"]),
        "{} must end in .npy or .nc",
        path.display()
    );
    Ok(())
}
