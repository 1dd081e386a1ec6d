use burn::module::Module;

use crate::base::notice::notify;
use crate::{AnyTensor, Callback, Context, Result, Weights};

/// Prints the sizes of a task's parts to standard error when a fit starts.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ModelSummary;

impl ModelSummary {
    /// The callback.
    pub fn new() -> Self {
        Self
    }

    /// The table that it prints. A module with a single part is opened up until there are several.
    pub fn table(module: &impl Module) -> String {
        Self::table_of(Weights::of(module), |_, tensor| tensor.shape().num_elements())
    }

    fn table_of(weights: Weights, count_of: impl Fn(&str, &AnyTensor) -> usize) -> String {
        let parts_at = |depth: usize| {
            let mut parts: Vec<(String, usize)> = Vec::new();
            for (path, tensor) in weights.iter() {
                let name = path.split('.').take(depth).collect::<Vec<_>>().join(".");
                let count = count_of(path, tensor);
                match parts.last_mut().filter(|(last, _)| *last == name) {
                    Some((_, total)) => *total += count,
                    None => parts.push((name, count)),
                }
            }
            parts
        };
        let mut rows =
            (1..8).map(parts_at).find(|parts| parts.len() > 1).unwrap_or_else(|| parts_at(1));
        let total: usize = rows.iter().map(|(_, count)| count).sum();
        let trainable: usize =
            weights.trainable().iter().map(|(path, tensor)| count_of(path, tensor)).sum();
        rows.extend([("Trainable".to_owned(), trainable), ("Total".to_owned(), total)]);

        let width = rows.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0);
        let mut lines = vec![format!("{:width$}  {:>13}", "Part", "Parameters")];
        lines.extend(rows.iter().map(|(name, count)| {
            format!("{name:width$}  {:>13}", indicatif::HumanCount(*count as u64).to_string())
        }));
        for place in [lines.len() - 2, 1] {
            lines.insert(place, "-".repeat(width + 15));
        }
        lines.join("\n")
    }
}

impl<T: Module> Callback<T> for ModelSummary {
    fn on_fit_start(&mut self, context: &mut Context, task: &mut T) -> Result<()> {
        if context.rank() == 0 {
            notify(Self::table_of(Weights::of(task), |path, tensor| {
                context.whole_shape(path).unwrap_or(&tensor.shape()).num_elements()
            }));
        }
        Ok(())
    }
}
