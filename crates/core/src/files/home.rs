use std::path::{Path, PathBuf};

/// Replaces a leading `~` by the home folder, as a shell would. Without that, a path from a file or
/// from code would make a folder named `~`.
pub fn expand_home(path: impl AsRef<Path>) -> PathBuf {
    let path = path.as_ref();
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.to_owned(),
    }
}
