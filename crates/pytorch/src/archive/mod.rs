//! Reads a `.pt2` file, which is a zip archive. The file isn't trusted: nothing in it is run or
//! unpickled, and its size limits the memory that opening it takes.

pub mod schema;
mod tensors;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use burn::tensor::TensorData;
use nilas_core::{Error, Result, ensure};
use serde::de::DeserializeOwned;
use zip::{CompressionMethod, ZipArchive};

use schema::{ExportedProgram, MAJOR_VERSION, Payload, Payloads, Versioned};

/// `nilas.export` puts the graph for evaluation, with its constants, in this folder.
pub const EVALUATION: &str = "nilas/evaluation/";
const FORMAT_VERSION: &[u8] = b"1";
const MOST_JSON_BYTES: u64 = 512 << 20;
/// Tensors may take this many times the file's size, since an `i8` is held as an `i64`.
const GROWTH: u64 = 10;
/// They may take this much more, since a small constant may be an expanded view of a smaller one.
const SPARE_BYTES: u64 = 256 << 20;

pub struct Archive {
    zip: ZipArchive<BufReader<File>>,
    /// The one folder that holds every entry.
    root: String,
    /// How many more bytes may be read or allocated.
    budget: u64,
    /// Several tensors may be views of one entry.
    latest: (String, Vec<u8>),
}

/// A tensor in the archive.
#[derive(Clone)]
pub struct Stored {
    folder: String,
    pub payload: Payload,
}

impl Stored {
    /// Tells it from every tensor but those that it is tied to.
    pub fn place(&self) -> String {
        format!("{}{} {:?}", self.folder, self.payload.path_name, self.payload.tensor_meta)
    }
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata().map_err(Error::invalid)?.is_file(), "it isn't a file");
        let file = File::open(path).map_err(Error::invalid)?;
        let len = file.metadata().map_err(Error::invalid)?.len();
        let zip = ZipArchive::new(BufReader::new(file)).map_err(|cause| {
            Error::invalid(format!("it is damaged, or torch.export.save didn't write it ({cause})"))
        })?;
        let first =
            zip.file_names().next().transpose().map_err(Error::invalid)?.unwrap_or_default();
        let root = first.split('/').next().unwrap_or_default().to_owned();
        let budget = len.saturating_mul(GROWTH).saturating_add(SPARE_BYTES);
        let mut archive = Self { zip, root, budget, latest: Default::default() };
        ensure!(
            !archive.has("data.pkl"),
            "it holds what torch.save or torch.jit.save writes. Export the model with nilas.export"
        );
        ensure!(
            archive.has("data/weights/model_weights_config.json"),
            "it lacks a list of weights. Export the model with nilas.export, and PyTorch 2.11 or later"
        );
        ensure!(
            !archive.has("byteorder") || archive.read("byteorder")? == b"little",
            "its numbers aren't little-endian"
        );
        ensure!(
            !archive.has_evaluation_graph() || archive.read("nilas/version")? == FORMAT_VERSION,
            "a later version of Nilas exported it"
        );
        Ok(archive)
    }

    pub fn has_evaluation_graph(&self) -> bool {
        self.has("nilas/version")
    }

    /// The program in `folder`, which is empty or [`EVALUATION`].
    pub fn program(&mut self, folder: &str) -> Result<ExportedProgram> {
        let name = format!("{folder}models/model.json");
        let bytes = self.read_json(&name)?;
        let major = parse::<Versioned>(&name, &bytes)?.schema_version.major;
        ensure!(
            major == MAJOR_VERSION,
            "it has version {major} of PyTorch's format, and Nilas reads version {MAJOR_VERSION}"
        );
        parse(&name, &bytes)
    }

    /// The weights, and the constants of the program in `folder`, by name.
    pub fn tensors(&mut self, folder: &str) -> Result<Vec<(String, Stored)>> {
        let mut tensors = Vec::new();
        for (folder, kind) in [("", "weights"), (folder, "constants")] {
            let folder = format!("{folder}data/{kind}/");
            let name = format!("{folder}model_{kind}_config.json");
            for (name, payload) in parse::<Payloads>(&name, &self.read_json(&name)?)?.config {
                tensors.push((name, Stored { folder: folder.clone(), payload }));
            }
        }
        Ok(tensors)
    }

    /// Reads a tensor as `f32`, `i64` or `bool`. It reverses the axes if `transposes`.
    pub fn load(&mut self, stored: &Stored, transposes: bool) -> Result<TensorData> {
        let meta = stored.payload.tensor_meta.as_ref().filter(|_| !stored.payload.use_pickle);
        let meta = meta.ok_or_else(|| {
            Error::invalid(
                "it is pickled, as tensor subclasses are, and Nilas reads only plain tensors",
            )
        })?;
        let layout = tensors::Layout::of(meta, transposes)?;
        self.spend(layout.bytes_when_loaded())?;
        let name = format!("{}{}", stored.folder, stored.payload.path_name);
        if self.latest.0 != name {
            self.latest = (name.clone(), self.read(&name)?);
        }
        layout.decode(&self.latest.1)
    }

    fn has(&self, name: &str) -> bool {
        self.zip.index_for_name(&format!("{}/{name}", self.root)).is_some()
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        ensure!(bytes <= self.budget, "the archive describes far more data than it holds");
        self.budget -= bytes;
        Ok(())
    }

    fn read_json(&mut self, name: &str) -> Result<Vec<u8>> {
        ensure!(self.size(name)? <= MOST_JSON_BYTES, "its {name} is above the limit of 512 MiB");
        self.read(name)
    }

    fn size(&mut self, name: &str) -> Result<u64> {
        let index = self.zip.index_for_name(&format!("{}/{name}", self.root));
        let index = index.ok_or_else(|| Error::invalid(format!("the archive lacks {name}")))?;
        let entry = self.zip.by_index_raw(index).map_err(|cause| damaged(name, cause))?;
        // Refusing compression rules out an entry that unpacks to far more than the file's size.
        ensure!(
            entry.compression() == CompressionMethod::Stored,
            "its {name} is compressed, which PyTorch never does. Use the file as it was saved"
        );
        Ok(entry.compressed_size())
    }

    /// Reading an entry to its end checks its CRC.
    fn read(&mut self, name: &str) -> Result<Vec<u8>> {
        let size = self.size(name)?;
        self.spend(size)?;
        let mut bytes = Vec::new();
        let entry = self.zip.by_name(&format!("{}/{name}", self.root));
        let mut entry = entry.map_err(|cause| damaged(name, cause))?;
        entry.read_to_end(&mut bytes).map_err(|cause| damaged(name, cause))?;
        Ok(bytes)
    }
}

fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("its {name} is damaged ({cause})"))
}

fn parse<T: DeserializeOwned>(name: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| damaged(name, cause))
}
