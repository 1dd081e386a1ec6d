//! `NILAS_IMITATE`: has this GPU lack what others do, so that tests reach the code for those.

use std::sync::LazyLock;

use crate::base::description::Description;
use crate::base::error::{Error, Result};

/// That of an L40 or an RTX 3090.
pub(super) const OLDER_SHARED_BYTES: usize = 99 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Imitation {
    /// Our kernels are for compute capability 8.0, with [`OLDER_SHARED_BYTES`].
    OlderGpu,
    NoUnevenPadding,
    NoCapture,
    NoMemoryPools,
}

const NAMES: [(&str, Imitation); 4] = [
    ("older-gpu", Imitation::OlderGpu),
    ("no-uneven-padding", Imitation::NoUnevenPadding),
    ("no-capture", Imitation::NoCapture),
    ("no-memory-pools", Imitation::NoMemoryPools),
];

static CHOSEN: LazyLock<Result<Vec<(&str, Imitation)>>> = LazyLock::new(|| {
    let list = std::env::var_os("NILAS_IMITATE").unwrap_or_default();
    let find = |word: &str| {
        NAMES.into_iter().find(|(name, _)| *name == word).ok_or_else(|| {
            let names = NAMES.map(|(name, _)| name).join(", ");
            Error::Invalid(format!("NILAS_IMITATE has {word:?}; it takes a list of {names}"))
        })
    };
    list.to_string_lossy().split([',', ' ']).filter(|word| !word.is_empty()).map(find).collect()
});

impl Imitation {
    pub fn is_on(self) -> bool {
        CHOSEN.iter().flatten().any(|(_, chosen)| *chosen == self)
    }
}

/// Its name says what is imitated, which also keeps its entries in the cache apart.
pub(super) fn describe(mut gpu: Description) -> Result<Description> {
    for (name, _) in CHOSEN.as_ref().map_err(Clone::clone)? {
        gpu.name += &format!(" [imitating {name}]");
    }
    if Imitation::OlderGpu.is_on() {
        gpu.capability = gpu.capability.min((8, 0));
    }
    Ok(gpu)
}
