//! The graphs and the list of tensors in an archive, which can be read without loading any weight.

use std::fmt;
use std::path::Path;

use nilas_core::internal::with_plain_errors;
use nilas_core::{Error, Result};

use crate::archive::{Archive, EVALUATION};
use crate::graph::{self, Graph};
use crate::state::{Catalog, Role};

const LINES_SHOWN: usize = 3;

/// What an archive holds. Its `Display` lists the inputs, the outputs, the parameters and any unsupported
/// operations.
pub struct Description {
    pub(crate) catalog: Catalog,
    pub(crate) exported: Graph,
    /// Only `nilas.export` saves one.
    pub(crate) evaluation: Option<Graph>,
}

impl Description {
    /// Reads a `.pt2` file. Unlike [`Program::open`](crate::Program::open), it accepts unsupported operations.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        with_plain_errors(|| Self::of(&mut Archive::open(path)?))
            .map_err(|cause| Error::reading(path, cause))
    }

    pub(crate) fn of(archive: &mut Archive) -> Result<Self> {
        let (mut catalog, has_evaluation_graph) =
            (Catalog::default(), archive.has_evaluation_graph());
        let mut build = |folder| {
            catalog.start_graph(archive.tensors(folder)?);
            graph::build(&archive.program(folder)?, &mut catalog)
        };
        let mut exported = build("")?;
        let mut evaluation = has_evaluation_graph.then(|| build(EVALUATION)).transpose()?;
        catalog.choose_layers(
            &mut [&mut exported].into_iter().chain(&mut evaluation).collect::<Vec<_>>(),
        );
        Ok(Self { catalog, exported, evaluation })
    }

    /// One line for each operation that Nilas lacks, followed by the Python lines that call it.
    pub(crate) fn unsupported(&self) -> String {
        let mut all = self.exported.findings.unsupported.clone();
        for (name, lines) in self.evaluation.iter().flat_map(|graph| &graph.findings.unsupported) {
            all.entry(name.clone()).or_default().extend_from_slice(lines);
        }
        let mut text = String::new();
        for (name, mut lines) in all {
            lines.sort();
            lines.dedup();
            text += &format!("\n  {}", name.escape_debug());
            lines.iter().take(LINES_SHOWN).for_each(|line| text += &format!("\n    {line}"));
            if lines.len() > LINES_SHOWN {
                text += &format!("\n    and {} more lines", lines.len() - LINES_SHOWN);
            }
        }
        text
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Inputs:")?;
        for input in &self.exported.inputs.list {
            writeln!(f, "  {}", input.to_string().escape_debug())?;
        }
        writeln!(f, "Outputs:")?;
        for (place, (name, _)) in self.exported.outputs.iter().enumerate() {
            writeln!(f, "  output.{place}: {}", name.escape_debug())?;
        }
        writeln!(f, "Parameters:")?;
        let mut count = 0_f64;
        for entry in self.catalog.entries.iter().filter(|entry| entry.role == Role::Parameter) {
            let (shape, frozen) =
                (entry.shape(), if entry.is_trainable() { "" } else { ", frozen" });
            writeln!(f, "  {}: {shape:?}{frozen}", entry.names.join(" = ").escape_debug())?;
            count += shape.iter().map(|&len| len as f64).product::<f64>();
        }
        writeln!(f, "  They hold {count} values in all.")?;
        let findings = &self.exported.findings;
        let modes =
            match (&self.evaluation, &findings.in_training_mode, &findings.in_evaluation_mode) {
                (Some(_), ..) => "training and evaluation",
                (_, Some(_), _) => "training only",
                (_, _, Some(_)) => "evaluation only",
                _ => "one graph, with no dropout or running statistics",
            };
        writeln!(f, "Modes: {modes}")?;
        let unsupported = self.unsupported();
        write!(
            f,
            "Unsupported operations:{}",
            if unsupported.is_empty() { " none" } else { &unsupported }
        )
    }
}
