//! Picture files that have no classes.

use std::path::{Path, PathBuf};

use nilas_datasets::ImageFolder;
use nilas_trainer::prelude::{Error, Result, Rng};

use super::record::{Field, Record};
use super::{Table, extension};

pub struct Pictures(pub Vec<PathBuf>);

pub fn is_picture(path: &Path) -> bool {
    ImageFolder::EXTENSIONS.contains(&&extension(path)[..])
}

impl Table for Pictures {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        let describe = |path: &PathBuf| {
            (path.file_name().map(ToOwned::to_owned), path.metadata().map(|file| file.len()).ok())
        };
        let files = format!("{:?}", Vec::from_iter(self.0.iter().map(describe)));
        Ok(Some(xxhash_rust::xxh3::xxh3_64(files.as_bytes())))
    }

    fn record(&self, index: usize, _: &mut Rng) -> Result<Box<dyn Record + '_>> {
        Ok(Box::new(Picture(&self.0[index])))
    }
}

struct Picture<'a>(&'a Path);

impl Record for Picture<'_> {
    fn columns(&self) -> Vec<String> {
        vec!["image".into()]
    }

    fn field(&self, _: &str) -> Result<Field> {
        std::fs::read(self.0).map(Field::Bytes).map_err(Error::invalid)
    }

    fn place(&self) -> Option<String> {
        Some(self.0.display().to_string())
    }
}
