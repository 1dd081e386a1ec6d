//! What a machine has of CUDA: where a Python environment keeps it, and whether its versions fit.

use std::fmt;
use std::path::{Path, PathBuf};

use super::description::Description;
use super::error::{Error, Result};

/// A major and a minor version of CUDA.
pub type Version = (u32, u32);

/// A part of CUDA that is installed by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)] // They are NVIDIA's names.
pub enum Package {
    Nvrtc,
    Runtime,
    Crt,
    Cccl,
    Cublas,
    Cudnn,
    Nccl,
}

impl Package {
    /// Its name on PyPI, for this major version of CUDA.
    pub fn wheel(self, major: u32) -> String {
        let name = match (self, major) {
            (Self::Nvrtc, _) => "cuda-nvrtc",
            (Self::Runtime, _) => "cuda-runtime",
            (Self::Crt, ..13) => "cuda-nvcc",
            (Self::Crt, _) => "cuda-crt",
            (Self::Cccl, _) => "cuda-cccl",
            (Self::Cublas, _) => "cublas",
            (Self::Cudnn, _) => "cudnn",
            (Self::Nccl, _) => "nccl",
        };
        match major < 13 || matches!(self, Self::Cudnn | Self::Nccl) {
            true => format!("nvidia-{name}-cu{major}"),
            false => format!("nvidia-{name}"),
        }
    }
}

/// The headers that Burn's kernels include. The last is in `cccl/` from CUDA 13 on.
const HEADERS: [(Package, &[&str]); 3] = [
    (Package::Runtime, &["cuda_runtime.h"]),
    (Package::Crt, &["crt/mma.h"]),
    (Package::Cccl, &["nv/target", "cccl/nv/target"]),
];

/// The first header that none of these folders has, with its package.
pub fn missing_header(folders: &[PathBuf]) -> Option<(Package, &'static str)> {
    let is_there = |name: &&str| folders.iter().any(|folder| folder.join(name).is_file());
    let (package, names) = HEADERS.into_iter().find(|(_, names)| !names.iter().any(is_there))?;
    Some((package, names[0]))
}

/// The folders of virtual or conda environments, the most preferred first.
#[derive(Clone, Debug)]
pub struct Environments(pub Vec<PathBuf>);

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

impl Environments {
    /// Those that are active, and the one that this program is installed in.
    pub fn active() -> Self {
        let named = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
        let own =
            std::env::current_exe().ok().and_then(|path| Some(path.parent()?.parent()?.to_owned()));
        let is_environment = |root: &PathBuf| {
            ["pyvenv.cfg", "conda-meta"].iter().any(|mark| root.join(mark).exists())
        };
        Self(
            named
                .filter(|root| !root.is_empty())
                .map(PathBuf::from)
                .chain(own.filter(is_environment))
                .collect(),
        )
    }

    /// Each wheel's folder, such as `nvidia/cudnn`, and then conda's.
    fn prefixes(root: &Path) -> Vec<PathBuf> {
        let wheels = entries(&root.join("lib"))
            .into_iter()
            .flat_map(|python| entries(&python.join("site-packages/nvidia")));
        wheels.chain(entries(&root.join("targets"))).chain([root.to_owned()]).collect()
    }

    /// A shared library, by its file's name.
    pub fn library(&self, name: &str) -> Option<PathBuf> {
        let prefixes = self.0.iter().flat_map(|root| Self::prefixes(root));
        prefixes.map(|prefix| prefix.join("lib").join(name)).find(|path| path.is_file())
    }

    /// The folders of headers for this major version, from the first environment that has any. CUDA 12's
    /// wheels have a folder each.
    pub fn headers(&self, major: u32) -> Vec<PathBuf> {
        let shared = format!("cu{major}");
        let names: &[&str] =
            if major < 13 { &["cuda_runtime", "cuda_nvcc", "cuda_cccl"] } else { &[&shared] };
        let of_root = |root: &PathBuf| {
            let prefixes = Self::prefixes(root);
            let is_wheel = |prefix: &&PathBuf| names.iter().any(|name| prefix.ends_with(name));
            let wheels =
                prefixes.iter().filter(is_wheel).map(|prefix| vec![prefix.join("include")]);
            let conda = entries(&root.join("targets")).into_iter().chain([root.clone()]);
            let conda = conda.map(|prefix| vec![prefix.join("include")]);
            let has_runtime = |folders: &Vec<PathBuf>| {
                folders.iter().any(|folder| folder.join("cuda_runtime.h").is_file())
            };
            [wheels.flatten().collect()].into_iter().chain(conda).find(has_runtime)
        };
        self.0.iter().find_map(of_root).unwrap_or_default()
    }
}

/// Makes `target` a folder with links to all that these hold. Several processes may do so at once.
pub fn link_together(folders: &[PathBuf], target: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(target)?;
    for path in folders.iter().flat_map(|folder| entries(folder)) {
        match std::os::unix::fs::symlink(&path, target.join(path.file_name().unwrap_or_default())) {
            Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// The NVRTC that has been loaded.
#[derive(Clone, Debug)]
pub struct Compiler {
    /// Its file.
    pub path: PathBuf,
    /// Its version.
    pub version: Version,
    /// The compute capabilities that it compiles for, as 10 · major + minor.
    pub architectures: Vec<u32>,
}

impl Compiler {
    /// What won't work with it in a program that was built for this version of CUDA.
    pub fn caveat(&self, built_for: Version) -> Option<String> {
        // Burn decides as it is built whether the headers have `htanh`.
        const HALF_TANH: Version = (12, 8);
        let (major, minor) = self.version;
        (self.version < HALF_TANH && built_for >= HALF_TANH).then(|| {
            format!(
                "with CUDA {major}.{minor} ({}), this build can't compile Burn's own tanh or GELU gradient in half \
                 precision, which only uncompiled steps use; install CUDA 12.8 or later, or build with \
                 CUDARC_CUDA_VERSION={major}{minor:02}0",
                self.path.display()
            )
        })
    }

    /// Checks that what it makes runs on this GPU, under a driver for this version of CUDA.
    pub fn check(&self, driver: Version, gpu: &Description) -> Result<()> {
        let (major, minor) = gpu.capability;
        let architecture = 10 * major + minor;
        let wheel = |major| Package::Nvrtc.wheel(major);
        let problem = if self.version > driver {
            // Burn hands the driver PTX, which an older one refuses.
            let (major, minor) = driver;
            format!(
                "is newer than the driver, which runs CUDA {major}.{minor}; update the driver, or install {}=={major}.{minor}.*",
                wheel(major)
            )
        } else if self.architectures.contains(&architecture) {
            return Ok(());
        } else {
            let is_too_old = self.architectures.iter().all(|known| *known > architecture);
            let remedy = if is_too_old {
                wheel(self.version.0.saturating_sub(1))
            } else {
                format!("a newer {}", wheel(driver.0))
            };
            format!(
                "can't compile for {} (compute capability {major}.{minor}); install {remedy}",
                gpu.name
            )
        };
        let (major, minor) = self.version;
        Err(Error::Unavailable(format!(
            "NVRTC {major}.{minor} ({}) {problem}. One on the system's library path comes before that of an environment",
            self.path.display()
        )))
    }
}

/// One line of a report on a machine's GPUs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked, such as "cuDNN".
    pub subject: String,
    /// What was found, or what is wrong and its remedy.
    pub outcome: Result<String>,
}

impl Finding {
    pub(crate) fn new(subject: impl Into<String>, outcome: Result<String>) -> Self {
        Self { subject: subject.into(), outcome }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.outcome {
            Ok(found) => write!(f, "ok      {}: {found}", self.subject),
            Err(error) => write!(f, "FAILED  {}: {error}", self.subject),
        }
    }
}
