//! Verifies the graph after each pass, and writes it to the folder that `NILAS_DUMP` names.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::plan::Plan;
use crate::{Error, Graph, INTRINSICS, PRELUDE};

/// It watches one compilation.
pub(crate) struct Inspector {
    folder: Option<PathBuf>,
    graphs_seen: usize,
}

impl Inspector {
    pub fn new() -> Self {
        static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);
        let root = std::env::var_os("NILAS_DUMP").filter(|root| !root.is_empty());
        // Several ranks may write to the same folder.
        let folder = root.map(|root| {
            let number = COMPILATIONS.fetch_add(1, Ordering::Relaxed);
            PathBuf::from(root).join(format!("{}-{number:03}", std::process::id()))
        });
        Self { folder, graphs_seen: 0 }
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
        std::fs::create_dir_all(folder)
            .and_then(|()| std::fs::write(folder.join(name), text.to_string()))
            .map_err(|error| {
                Error::Switch(format!("NILAS_DUMP can't write to {}: {error}", folder.display()))
            })
    }
}
