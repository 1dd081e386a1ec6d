use nilas_core::{Error, Result};
use regex::Regex;

/// How a model's tensors are named in a file. One serves both to load and to export.
///
/// It starts from PyTorch's conventions: a normalization's `gamma` and `beta` are `weight` and
/// `bias`, and a `Linear`'s weight is transposed. Nilas's checkpoints and joined files need neither. Patterns are
/// regular expressions, and match anywhere in a name.
///
/// ```
/// let names = nilas_pretrained::Names::new()
///     .rename(r"^blocks\.(\d+)\.", "h.${1}.")
///     .prefix("transformer.")
///     .skip(r"\.attn\.bias$");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Names {
    renames: Vec<(String, String)>,
    prefix: String,
    skipped: Vec<String>,
    untransposed: Vec<String>,
}

impl Names {
    /// The file has the model's own paths.
    pub fn new() -> Self {
        Self::default()
    }

    /// Turns `pattern` in the model's paths into `replacement`, which is the file's way. Renamings
    /// apply in order.
    pub fn rename(mut self, pattern: &str, replacement: &str) -> Self {
        self.renames.push((pattern.into(), replacement.into()));
        self
    }

    /// The model is the part of the file whose names start with this. The rest isn't looked at.
    pub fn prefix(self, prefix: &str) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Doesn't load the file's names that match, and lets the model keep its own for them: a new
    /// head, for example. An export still has them.
    pub fn skip(mut self, pattern: &str) -> Self {
        self.skipped.push(pattern.into());
        self
    }

    /// For the file's names that match, a `Linear`'s weight is `[inputs, outputs]` there too, as in
    /// GPT-2's `Conv1D`. A file that Nilas wrote records this itself.
    pub fn untransposed(mut self, pattern: &str) -> Self {
        self.untransposed.push(pattern.into());
        self
    }

    pub(crate) fn compile(&self) -> Result<Rules> {
        let regex = |pattern: &String| {
            Regex::new(pattern)
                .map_err(|cause| Error::invalid(format!("{pattern:?} is no pattern: {cause}")))
        };
        let renames = self.renames.iter().map(|(from, to)| Ok((regex(from)?, to.clone())));
        Ok(Rules {
            renames: renames.collect::<Result<_>>()?,
            prefix: self.prefix.clone(),
            skipped: self.skipped.iter().map(regex).collect::<Result<_>>()?,
            untransposed: self.untransposed.iter().map(regex).collect::<Result<_>>()?,
        })
    }
}

pub(crate) struct Rules {
    renames: Vec<(Regex, String)>,
    prefix: String,
    skipped: Vec<Regex>,
    untransposed: Vec<Regex>,
}

impl Rules {
    pub fn name_in_file(&self, path: &str) -> String {
        let renamed = self.renames.iter().fold(path.to_owned(), |name, (pattern, replacement)| {
            pattern.replace_all(&name, replacement).into_owned()
        });
        format!("{}{renamed}", self.prefix)
    }

    pub fn loads(&self, name: &str) -> bool {
        name.starts_with(&self.prefix) && !self.skipped.iter().any(|skip| skip.is_match(name))
    }

    pub fn transposes(&self, name: &str) -> bool {
        !self.untransposed.iter().any(|pattern| pattern.is_match(name))
    }
}
