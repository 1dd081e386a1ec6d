//! Verifies the graph after each pass, and writes it to the folder that `NILAS_DUMP` names.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::plan::Plan;
use crate::{Error, Graph, INTRINSICS, PRELUDE};

/// It watches one compilation.
pub(crate) struct Inspector {
    folder: Option<PathBuf>,
    graphs_seen: usize,
}

/// Makes the folder that `NILAS_DUMP` names, if it names one.
pub(crate) fn dump_folder() -> Result<Option<PathBuf>, Error> {
    let root = std::env::var_os("NILAS_DUMP").filter(|root| !root.is_empty()).map(PathBuf::from);
    root.map(|root| make(&root, Ok).map(|()| root)).transpose()
}

/// Makes the folder, and then has `fill` write to it.
fn make(folder: &Path, fill: impl FnOnce(()) -> std::io::Result<()>) -> Result<(), Error> {
    let failed = |error| format!("NILAS_DUMP can't write to {}: {error}", folder.display());
    std::fs::create_dir_all(folder).and_then(fill).map_err(|error| Error::Switch(failed(error)))
}

impl Inspector {
    pub fn new() -> Result<Self, Error> {
        static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);
        // Several ranks may write to the same folder.
        let folder = dump_folder()?.map(|root| {
            let number = COMPILATIONS.fetch_add(1, Ordering::Relaxed);
            root.join(format!("{}-{number:03}", std::process::id()))
        });
        Ok(Self { folder, graphs_seen: 0 })
    }

    pub fn graph(&mut self, pass: &'static str, graph: &Graph) -> Result<(), Error> {
        self.write(&format!("{:02}-{pass}.txt", self.graphs_seen), graph)?;
        self.graphs_seen += 1;
        if cfg!(debug_assertions) || self.folder.is_some() {
            graph.verify().map_err(|problem| Error::InvalidGraph { pass, problem })?;
        }
        Ok(())
    }

    pub fn plan(&self, plan: &Plan) -> Result<(), Error> {
        self.write("prelude.cu", format_args!("{INTRINSICS}{PRELUDE}"))?;
        for (number, source) in plan.sources.iter().enumerate() {
            self.write(&format!("kernel-{number}.cu"), source)?;
        }
        self.write("plan.txt", plan)
    }

    fn write(&self, name: &str, text: impl Display) -> Result<(), Error> {
        let Some(folder) = &self.folder else { return Ok(()) };
        make(folder, |()| std::fs::write(folder.join(name), text.to_string()))
    }
}
