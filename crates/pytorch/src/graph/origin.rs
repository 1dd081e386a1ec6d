//! Where in the Python model an operation came from.

use crate::archive::schema::Metadata;

const MOST_CHARACTERS: usize = 300;

pub struct Origin {
    /// It reads as in `model.py:12: x = self.head(x)`.
    pub line: String,
    /// PyTorch's `nn_module_stack`.
    modules: String,
}

impl Origin {
    pub fn of(metadata: &Metadata) -> Self {
        let line = users_line(&metadata.stack_trace).unwrap_or_else(|| "an unknown line".into());
        // The text goes to a terminal, and may be anyone's.
        let line = line.chars().filter(|c| !c.is_control()).take(MOST_CHARACTERS).collect();
        Self { line, modules: metadata.nn_module_stack.clone() }
    }

    /// The modules whose `forward` was running, outermost first. Each has a key, which differs for each
    /// call of the module, and its path.
    pub fn modules(&self) -> impl Iterator<Item = (&str, &str)> {
        self.modules.split(';').filter_map(|entry| {
            let mut fields = entry.split(',');
            fields.next().zip(fields.next())
        })
    }
}

/// The innermost frame of a traceback that lies outside PyTorch, or else the innermost.
fn users_line(traceback: &str) -> Option<String> {
    let frames = || traceback.split("File \"").skip(1);
    let is_pytorchs =
        |frame: &&str| frame.lines().next().is_some_and(|place| place.contains("/torch/"));
    let frame = frames().filter(|frame| !is_pytorchs(frame)).last().or_else(|| frames().last())?;
    let (file, rest) = frame.split_once("\", line ")?;
    let (number, rest) = rest.split_once(',')?;
    let file = file.rsplit_once("site-packages/").map_or(file, |(_, within)| within);
    Some(match rest.lines().nth(1).map(str::trim).filter(|code| !code.is_empty()) {
        Some(code) => format!("{file}:{number}: {code}"),
        None => format!("{file}:{number}"),
    })
}
