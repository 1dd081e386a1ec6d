//! Times the index of six variables over 45 years, and the loader on `full`-sized clips.

use std::path::{Path, PathBuf};
use std::time::Instant;

use nilas_core::Share;
use nilas_models::{Date, Series, npy};
use nilas_trainer::prelude::*;

const DAYS: i64 = 16_436;
/// Each variable's files are links to this many, which together are far more than a processor's cache.
const DISTINCT: i64 = 300;
const VARIABLES: [&str; 6] = ["sic", "siu", "siv", "u10", "v10", "t2m"];
const CLIPS: usize = 1000;

/// As its users keep it: a folder for each month, and a list of the paths.
fn write_variable(root: &Path, name: &str) -> Result<PathBuf> {
    let mut paths = Vec::<PathBuf>::new();
    let mut rng = Seed(0).rng();
    for (day, date) in (0..DAYS).filter_map(|day| Date::new(1979, 1, 1)?.plus(day)).enumerate() {
        let date = date.to_string().replace('-', "");
        let path = root.join(format!("{name}/{}/{}/{name}_{date}.npy", &date[..4], &date[4..6]));
        match paths.get(day % DISTINCT as usize) {
            Some(first) => std::fs::create_dir_all(path.with_file_name(""))
                .and_then(|()| std::fs::hard_link(first, &path))?,
            None => npy::write(&path, &[448, 304], |file| {
                file.put(0, &Vec::from_iter((0..448 * 304).map(|_| rng.uniform())))
            })?,
        }
        paths.push(path);
    }
    let list = root.join(format!("{name}.txt"));
    std::fs::write(
        &list,
        String::from_iter(paths.iter().map(|path| format!("{}\n", path.display()))),
    )?;
    Ok(list)
}

pub fn time() -> Result<()> {
    let root = tempfile::tempdir()?;
    let lists = VARIABLES
        .iter()
        .map(|name| write_variable(root.path(), name))
        .collect::<Result<Vec<_>>>()?;
    let open = |paths: &[PathBuf]| {
        let start = Instant::now();
        Series::open_with(paths, &Default::default())
            .map(|series| (series, start.elapsed().as_secs_f64()))
    };
    let (series, by_lists) = open(&lists)?;
    let (_, by_folders) = open(&VARIABLES.map(|name| root.path().join(name)))?;
    assert_eq!((series.dates().len(), series.channels()), (DAYS as usize, 6));

    let mut loader =
        DataLoader::new(series.scaled_by(&series)?.clips(9, 1)?).shuffle(true).num_workers(2);
    let share = Share::new(Seed(0), 0, &burn::tensor::Device::flex());
    let start = Instant::now();
    loader.batches(&share)?.take(CLIPS).try_for_each(|batch| batch.map(drop))?;
    let rate = CLIPS as f64 / start.elapsed().as_secs_f64();
    println!(
        r#"{{"lists_s": {by_lists:.2}, "folders_s": {by_folders:.2}, "clips_per_s": {rate:.0}}}"#
    );
    Ok(())
}
