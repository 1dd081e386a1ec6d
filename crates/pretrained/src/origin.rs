//! Where a model's files are.

use std::path::{Path, PathBuf};

use hf_hub::{HFClientSync, HFError};
use nilas_core::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Folder(PathBuf),
    Hub { owner: String, name: String, revision: Option<String> },
}

impl Origin {
    /// The model that `owner/name` or `owner/name@revision` stands for.
    pub fn on_hub(source: &Path) -> Option<Self> {
        let text = source.to_str()?;
        let (model, revision) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        let (owner, name) = model.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word
                    .chars()
                    .all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let endings = [".safetensors", ".json", ".bin", ".pt", ".pth", ".ckpt"];
        let is_file_name = endings.iter().any(|ending| name.ends_with(ending));
        (is_word(owner) && is_word(name) && !is_file_name).then(|| Self::Hub {
            owner: owner.into(),
            name: name.into(),
            revision: revision.map(Into::into),
        })
    }

    /// The file on this machine, or `None` if the model has none of that name.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let (owner, name, revision) = match self {
            Self::Folder(folder) => return Ok(Some(folder.join(file)).filter(|path| path.exists())),
            Self::Hub { owner, name, revision } => (owner, name, revision),
        };
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        let fetched = HFClientSync::new().and_then(|client| {
            client
                .model(owner, name)
                .download_file()
                .filename(file)
                .maybe_revision(revision.clone())
                .local_files_only(["1", "true", "yes", "on"].contains(&offline.as_str()))
                .send()
        });
        match fetched {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(cause) => Err(Error::failed(format!(
                "{owner}/{name} is no path here, and Hugging Face didn't give its {file}: {cause}"
            ))),
        }
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.ok_or_else(|| Error::invalid(format!("{self} has no {file}")))
    }
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "the folder {}", folder.display()),
            Self::Hub { owner, name, .. } => write!(f, "{owner}/{name}"),
        }
    }
}
