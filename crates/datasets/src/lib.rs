//! Image folders, WebDataset tars and Parquet files for [`nilas_data`]'s loaders.
//!
//! ```no_run
//! use nilas_data::{DataLoader, ShardLoader};
//! use nilas_datasets::{ImageFolder, Transform, WebDataset};
//!
//! let transform = Transform::random_resized_crop(224).flip(true).imagenet();
//! let folder = DataLoader::new(ImageFolder::open("pets/train", transform)?).shuffle(true);
//! let stream = ShardLoader::new(WebDataset::open(["shards"])?, move |sample, rng| {
//!     Ok((transform.apply(sample.bytes("jpg")?, rng)?, sample.integer("cls")?))
//! });
//! # Ok::<(), nilas_data::Error>(())
//! ```

mod decode;
mod image_folder;
mod mixup;
mod parquet;
mod parquet_file;
mod rand_augment;
mod transform;
mod web_dataset;

pub use image_folder::ImageFolder;
pub use mixup::{Mixup, MixupSample};
pub use transform::Transform;
pub use web_dataset::{TarSample, WebDataset};

pub use self::parquet::{Parquet, Row};
