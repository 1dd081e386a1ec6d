//! Where a model's files are.

use std::path::{Path, PathBuf};

use nilas_core::{Error, Result};

use crate::hub::{CachedFile, HubModel};

/// A name with one of these endings is a file's, and is never looked for on the Hub.
const FILE_ENDINGS: [&str; 7] = [".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt", ".tar"];

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Folder(PathBuf),
    Hub(HubModel),
}

impl Origin {
    /// The model that `owner/name` or `owner/name@revision` stands for. `cause` says why `source`
    /// can't be read as a path.
    pub fn on_hub(source: &Path, cause: std::io::Error) -> Result<Self> {
        let text = source.to_str().unwrap_or_default();
        let (model, revision) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let is_word = |word: &&str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let words: Vec<_> = model.split('/').collect();
        let is_name =
            words.iter().all(is_word) && !FILE_ENDINGS.iter().any(|ending| model.ends_with(ending));
        match words[..] {
            [_, _] if is_name && revision == Some("") => {
                Err(Error::invalid(format!("{text} has no revision after its @")))
            }
            [owner, name] if is_name => Ok(Self::Hub(HubModel {
                owner: owner.into(),
                name: name.into(),
                revision: revision.map(Into::into),
            })),
            [name] if is_name => Err(Error::invalid(format!(
                "{name} is no file or folder here, and a Hugging Face name needs its owner too, as \
                 in openai-community/gpt2"
            ))),
            _ => Err(Error::reading(source, cause)),
        }
    }

    /// The first of `files` that the model has, on this machine.
    pub fn require(&self, files: &[&str]) -> Result<CachedFile> {
        let found = match self {
            Self::Folder(folder) => {
                let path = files.iter().map(|file| folder.join(file)).find(|path| path.exists());
                path.map(|path| CachedFile { link: path.clone(), contents: path })
            }
            Self::Hub(model) => model.find_first(files)?,
        };
        found.ok_or_else(|| match files {
            [file] => Error::invalid(format!("{self} has no {file}")),
            _ => Error::invalid(format!("{self} has none of {}", files.join(", "))),
        })
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "the folder {}", folder.display()),
            Self::Hub(model) => write!(f, "{model}"),
        }
    }
}
