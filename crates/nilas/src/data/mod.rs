//! Opens a file or folder as records with named columns, and loads batches of the model's inputs from them.

mod arrays;
mod batch;
mod columns;
mod pictures;
mod record;
mod rows;
mod splits;
mod text;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use nilas_datasets::{ImageFolder, Parquet, Transform, WebDataset};
use nilas_pytorch::{Input, Value};
use nilas_trainer::core::ensure;
use nilas_trainer::data::{ShardLoader, Shards};
use nilas_trainer::prelude::*;

use crate::settings::Settings;
use arrays::Arrays;
use batch::Sample;
use columns::Converter;
use pictures::{Pictures, is_picture};
use record::Record;
use rows::Rows;
pub use splits::Splits;

/// A stream is shuffled within a window of so many records.
const SHUFFLE_WINDOW: usize = 2000;

pub enum Source {
    Arrays(Arc<Arrays>),
    Rows(Arc<Rows>),
    Pictures(Arc<Pictures>),
    /// It has a folder of pictures for each class.
    ImageFolder(PathBuf),
    Parquet(Parquet),
    WebDataset(WebDataset),
}

/// The visible entries of a folder in the order of their names, or none for a file.
fn entries(path: &Path) -> Result<Vec<PathBuf>> {
    let failed = |cause| Error::read_failed(path, cause);
    if !path.metadata().map_err(failed)?.is_dir() {
        return Ok(Vec::new());
    }
    let all = path.read_dir().map_err(failed)?.map(|entry| Ok(entry.map_err(failed)?.path()));
    let mut all = all.collect::<Result<Vec<_>>>()?;
    all.retain(|entry| {
        entry.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
    });
    all.sort();
    Ok(all)
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Source {
    /// `paths` are files, or one folder.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let (path, inside) = (&paths[0], entries(&paths[0])?);
        ensure!(
            paths.len() == 1 || !paths.iter().any(|own| own.is_dir()),
            "{paths:?} are all named for one split; give the path of one"
        );
        let files = if path.is_dir() { inside.clone() } else { paths.to_vec() };
        let pictures: Vec<_> = files.iter().filter(|file| is_picture(file)).cloned().collect();
        let with = |kinds: &[&str]| -> Vec<PathBuf> {
            files.iter().filter(|file| kinds.contains(&&extension(file)[..])).cloned().collect()
        };
        let kinds = [&["npy", "safetensors"][..], &["csv", "tsv", "jsonl"], &["parquet"], &["tar"]]
            .map(with);
        let has_folders = inside.iter().any(|entry| entry.is_dir());
        match kinds.each_ref().map(|files| !files.is_empty()) {
            [true, false, false, false] => Ok(Self::Arrays(Arc::new(Arrays::open(&kinds[0])?))),
            [false, true, false, false] if !has_folders && kinds[1].len() == 1 => {
                Ok(Self::Rows(Arc::new(Rows::open(&kinds[1][0])?)))
            }
            [false, false, true, false] => Parquet::open(paths).map(Self::Parquet),
            [false, false, false, true] => WebDataset::open(paths).map(Self::WebDataset),
            [false, _, false, false] if has_folders => Ok(Self::ImageFolder(path.into())),
            [false, false, false, false] if !pictures.is_empty() => {
                Ok(Self::Pictures(Arc::new(Pictures(pictures))))
            }
            _ => Err(Error::reading(
                path,
                "the data must be one of these: .npy or .safetensors arrays, one .csv, .tsv or .jsonl file, \
                 .parquet files, WebDataset .tar files, pictures, or a folder of pictures for each class",
            )),
        }
    }

    /// The classes' names in the order of their numbers, if the data has names.
    pub fn class_names(&self, settings: &Settings) -> Result<Vec<String>> {
        Ok(match self {
            Self::ImageFolder(root) => {
                ImageFolder::open(root, Transform::resize(1, 1))?.classes().to_vec()
            }
            Self::Rows(rows) => rows.class_names(&columns::target_columns(settings)),
            _ => Vec::new(),
        })
    }

    pub fn loader(
        &self,
        inputs: &[Input],
        settings: &Settings,
        stage: Stage,
    ) -> Result<Loader<Vec<Value>>> {
        let converter = Converter::new(inputs, settings, stage)?;
        let fixed = inputs.iter().find_map(|input| *input.shape().first()?);
        ensure!(
            fixed.is_none_or(|fixed| fixed == settings.batch_size),
            "the model was exported for batches of exactly {}, and batch_size is {}. Export it with nilas.export, \
             and an example of at least two samples",
            fixed.unwrap_or_default(),
            settings.batch_size
        );
        let is_training = stage == Stage::Fit;
        let loading = Loading {
            settings,
            shuffles: is_training && settings.shuffle,
            drops_last: is_training && (settings.drop_last || fixed.is_some()),
        };
        Ok(match self {
            Self::Arrays(arrays) => loading.by_index(arrays.clone(), converter),
            Self::Pictures(files) => loading.by_index(files.clone(), converter),
            Self::Rows(rows) => loading.by_index(rows.clone(), converter),
            Self::ImageFolder(root) => {
                let folder = match stage {
                    Stage::Predict => ImageFolder::open(root, converter.transform()?)?,
                    _ => {
                        ImageFolder::with_classes(root, &settings.classes, converter.transform()?)?
                    }
                };
                loading.by_index(Arc::new(folder), converter)
            }
            Self::Parquet(files) => loading.stream(files.clone(), converter),
            Self::WebDataset(files) => loading.stream(files.clone(), converter),
        })
    }
}

/// Records that can be read in any order.
trait Table: Send + Sync + 'static {
    fn len(&self) -> usize;

    /// A hash that tells it from other data, so that a run isn't resumed on that.
    fn fingerprint(&self) -> Result<Option<u64>>;

    fn record(&self, index: usize, rng: &mut Rng) -> Result<Box<dyn Record + '_>>;
}

impl Table for ImageFolder {
    fn len(&self) -> usize {
        Dataset::len(self)
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        let identity = xxhash_rust::xxh3::xxh3_64(self.identity().as_bytes());
        Ok(Dataset::fingerprint(self)?.map(|contents| contents ^ identity))
    }

    fn record(&self, index: usize, rng: &mut Rng) -> Result<Box<dyn Record + '_>> {
        Ok(Box::new(self.get(index, rng)?))
    }
}

struct Converted(Arc<dyn Table>, Converter);

impl Dataset for Converted {
    type Sample = Sample;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn fingerprint(&self) -> Result<Option<u64>> {
        self.0.fingerprint()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<Sample> {
        self.1.convert(&*self.0.record(index, rng)?, rng)
    }
}

struct Loading<'a> {
    settings: &'a Settings,
    shuffles: bool,
    drops_last: bool,
}

impl Loading<'_> {
    fn by_index(&self, table: Arc<dyn Table>, converter: Converter) -> Loader<Vec<Value>> {
        let loader =
            DataLoader::new(Converted(table, converter)).batch_size(self.settings.batch_size);
        let loader = loader.shuffle(self.shuffles).drop_last(self.drops_last);
        Box::new(loader.num_workers(self.settings.num_workers).pin_memory(true))
    }

    fn stream<F: Shards<Record: Record>>(
        &self,
        files: F,
        converter: Converter,
    ) -> Loader<Vec<Value>> {
        let loader = ShardLoader::new(files, move |record, rng| converter.convert(&record, rng));
        let loader = loader.batch_size(self.settings.batch_size).drop_last(self.drops_last);
        let loader = if self.shuffles { loader.shuffle(SHUFFLE_WINDOW) } else { loader };
        Box::new(loader.num_workers(self.settings.num_workers).pin_memory(true))
    }
}
