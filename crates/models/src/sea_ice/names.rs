//! What the names of files and variables say.

use globset::{GlobBuilder, GlobMatcher};
use nilas_core::{Error, Result};

/// A pattern in which `*` is any text, and all else stands for itself. Letter case doesn't count.
#[derive(Clone)]
pub struct Wildcard(GlobMatcher);

impl Wildcard {
    pub fn new(pattern: &str) -> Result<Self> {
        let pattern = pattern.to_lowercase();
        // Two stars in a row would mean something else.
        let mut glob = pattern.split('*').map(globset::escape).collect::<Vec<_>>().join("*");
        while glob.contains("**") {
            glob = glob.replace("**", "*");
        }
        let glob = GlobBuilder::new(&glob).backslash_escape(false).build();
        Ok(Self(glob.map_err(|cause| Error::invalid(&cause).with_source(cause))?.compile_matcher()))
    }

    /// Whether all of `name` fits.
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.to_lowercase())
    }
}

/// Whether a name is that of a quantity other than ice concentration.
pub fn suggests_other_quantity(name: &str) -> bool {
    const WORDS: [&str; 16] = [
        "sst",
        "tos",
        "tas",
        "t2m",
        "temp",
        "temperature",
        "sit",
        "sithick",
        "thickness",
        "snow",
        "siu",
        "siv",
        "u10",
        "v10",
        "wind",
        "msl",
    ];
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphanumeric());
    !suggests_concentration(&name) && words.any(|word| WORDS.contains(&word))
}

pub fn suggests_concentration(name: &str) -> bool {
    let name = name.to_lowercase();
    let mut words = name.split(|letter: char| !letter.is_alphabetic());
    !["stdev", "error", "uncert", "flag", "qa_"].iter().any(|word| name.contains(word))
        && words.any(|word| {
            word.contains("conc")
                || ["sic", "aice", "aicen", "icec", "icecon", "ci"].contains(&word)
        })
}
