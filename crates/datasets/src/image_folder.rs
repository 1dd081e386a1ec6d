use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use nilas_core::internal::warn;
use nilas_core::{Error, Result, Rng, ensure};
use nilas_data::Dataset;
use nilas_data::ndarray::Array3;
use walkdir::WalkDir;
use xxhash_rust::xxh3::Xxh3;

use crate::Transform;

const EXTENSIONS: [&str; 14] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "pbm",
    "pnm",
];
const MAX_FILE_BYTES: u64 = 1 << 30;

/// Pictures in a folder for each class, as torchvision's `ImageFolder` reads them: JPEG, PNG, WebP,
/// BMP, TIFF, GIF or PNM. A sample is a picture and its class's number.
///
/// Hidden files and folders are passed over. So are files of other kinds, with a warning.
#[derive(Clone, Debug)]
pub struct ImageFolder {
    root: PathBuf,
    classes: Vec<String>,
    /// Paths below `root`, with their classes.
    files: Vec<(PathBuf, i64)>,
    transform: Transform,
}

impl ImageFolder {
    /// The extensions of the files that it reads, in lower case.
    #[doc(hidden)]
    pub const EXTENSIONS: &[&str] = &EXTENSIONS;

    /// The classes are `root`'s folders, numbered in the order of their names.
    pub fn open(root: impl AsRef<Path>, transform: Transform) -> Result<Self> {
        let root = root.as_ref();
        let mut classes = Vec::new();
        for entry in visible_entries(root, 1) {
            let entry = entry?;
            if entry.file_type().is_dir() {
                classes.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        let folder = Self::with_classes(root, &classes, transform)?;
        for (number, class) in classes.iter().enumerate() {
            if folder.files.binary_search_by_key(&(number as i64), |(_, class)| *class).is_err() {
                return Err(Error::reading(&root.join(class), "it has no picture"));
            }
        }
        Ok(folder)
    }

    /// With the numbers of another folder's `classes`, as validation needs. It may lack some.
    pub fn with_classes(
        root: impl AsRef<Path>,
        classes: &[String],
        transform: Transform,
    ) -> Result<Self> {
        let root = root.as_ref();
        transform.check()?;
        // If a name is given twice, its first number holds.
        let numbers: HashMap<_, _> = classes
            .iter()
            .enumerate()
            .rev()
            .map(|(number, name)| (name.as_str(), number))
            .collect();
        let (mut files, mut others) = (Vec::new(), Vec::new());
        for entry in visible_entries(root, usize::MAX) {
            let entry = entry?;
            let path = entry.path().strip_prefix(root).map_err(Error::failed)?;
            let extension = path.extension().unwrap_or_default();
            if entry.file_type().is_dir() {
                continue;
            } else if entry.depth() == 1
                || !EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
            {
                others.push(entry.into_path());
                continue;
            }
            let class = path.iter().next().unwrap_or_default().to_string_lossy();
            let number = *numbers.get(&*class).ok_or_else(|| {
                Error::reading(root, format!("its class {class:?} isn't among those given"))
            })?;
            files.push((path.to_owned(), number as i64));
        }
        ensure!(!files.is_empty(), "{} has no picture in a class's folder", root.display());
        if let Some(first) = others.first() {
            warn(format!(
                "{} files aren't pictures in a class's folder, and are left out; the first is {}",
                others.len(),
                first.display()
            ));
        }
        files.sort_by_key(|(_, class)| *class);
        Ok(Self { root: root.to_owned(), classes: classes.to_vec(), files, transform })
    }

    /// The classes' names, by number.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// The file of the sample at `index`.
    pub fn path(&self, index: usize) -> Option<PathBuf> {
        self.files.get(index).map(|(path, _)| self.root.join(path))
    }
}

fn visible_entries(root: &Path, depth: usize) -> impl Iterator<Item = Result<walkdir::DirEntry>> {
    let walk = WalkDir::new(root).min_depth(1).max_depth(depth).follow_links(true);
    let is_visible = |entry: &walkdir::DirEntry| {
        let name = entry.file_name();
        // Archives made on macOS unpack with such a folder.
        !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX"
    };
    let entries = walk.sort_by_file_name().into_iter().filter_entry(is_visible);
    entries.map(move |entry| entry.map_err(|cause| Error::reading(root, cause)))
}

impl Dataset for ImageFolder {
    type Sample = (Array3<f32>, i64);

    fn len(&self) -> usize {
        self.files.len()
    }

    fn identity(&self) -> String {
        let mut hash = Xxh3::new();
        for (path, class) in &self.files {
            hash.update(path.as_os_str().as_encoded_bytes());
            hash.update(&class.to_le_bytes());
        }
        format!("pictures ({:016x}), {}", hash.digest(), self.transform.identity())
    }

    /// A hash of the sizes of the files, and of the bytes of some. In a large folder, both are
    /// taken from evenly spaced files.
    fn fingerprint(&self) -> Result<Option<u64>> {
        const FILES_SIZED: usize = 1 << 16;
        const FILES_READ: usize = 1 << 11;
        const BYTES_READ_OF_EACH: u64 = 256 << 10;
        let spaced = |count: usize| {
            let files = self.files.iter().step_by(self.files.len().div_ceil(count));
            files.map(|(path, _)| self.root.join(path))
        };
        // A file that can't be read adds nothing here, and is reported when its turn comes.
        let mut hash = Xxh3::new();
        for path in spaced(FILES_SIZED) {
            hash.update(&path.metadata().map_or(0, |file| file.len()).to_le_bytes());
        }
        for path in spaced(FILES_READ) {
            let mut bytes = Vec::new();
            let read = |file: File| file.take(BYTES_READ_OF_EACH).read_to_end(&mut bytes);
            if File::open(path).and_then(read).is_ok() {
                hash.update(&bytes);
            }
        }
        Ok(Some(hash.digest()))
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Sample> {
        let path = self.path(index);
        let path = path.ok_or_else(|| Error::invalid(format!("there is no picture {index}")))?;
        if path.metadata().is_ok_and(|file| file.len() > MAX_FILE_BYTES) {
            return Err(Error::reading(&path, "it is above the limit of 1 GiB"));
        }
        let bytes = std::fs::read(&path).map_err(|cause| Error::reading(&path, cause))?;
        let picture = self.transform.apply(&bytes, rng);
        Ok((picture.map_err(|cause| Error::reading(&path, cause))?, self.files[index].1))
    }
}
