//! Finds the user's lines in a call stack, and the operation that they called.

use std::panic::Location;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use crate::base::error::{is_standard_library_file, is_users_file};

/// The most lines that a message shows: the one that failed, and those of its callers.
const MOST_LINES: usize = 4;
const NO_DEBUG_INFO: &str = "to see your line and the operation here, build your crate with \
    debug = \"limited\" in its Cargo profile, and without strip";

/// One call on a thread's stack.
#[derive(Clone, Copy)]
pub(super) struct Frame {
    pub return_address: usize,
    pub stack_pointer: usize,
}

impl From<&backtrace::Frame> for Frame {
    fn from(frame: &backtrace::Frame) -> Self {
        Self { return_address: frame.ip().addr(), stack_pointer: frame.sp().addr() }
    }
}

/// The calls that led to a failure, the innermost first.
pub(super) struct Stack {
    frames: Vec<Frame>,
    /// The panic's own location, if that is in the user's code. It is known without debug info.
    panic_line: Option<String>,
}

#[derive(Default)]
pub(super) struct Origin {
    /// The function of Burn's or Nilas's that the user called, such as `Linear::forward`.
    pub operation: Option<String>,
    /// The user's lines, or else advice on how to get them.
    pub line: Option<String>,
}

/// A function in a stack. One frame holds several if they were inlined.
struct Call {
    function: String,
    users_line: Option<String>,
    is_in_standard_library: bool,
}

impl Stack {
    pub fn capture(panic_location: Option<&Location>) -> Self {
        let mut frames = Vec::new();
        backtrace::trace(|frame| {
            frames.push(frame.into());
            true
        });
        let panic_line = panic_location
            .filter(|location| is_users_file(location.file()))
            .map(|location| format!("{}:{}", location.file(), location.line()));
        Self { frames, panic_line }
    }

    /// Continues a worker's stack with the frames of the thread that waits for it.
    pub fn called_from(mut self, waiting: impl Iterator<Item = Frame>) -> Self {
        // Another thread's addresses can't be compared with the catcher's boundary.
        self.frames.iter_mut().for_each(|frame| frame.stack_pointer = 0);
        self.frames.extend(waiting);
        self
    }

    /// Frames whose stack pointer is above `boundary` have no part in the failure.
    pub fn origin(self, boundary: usize) -> Origin {
        let (inside, outside): (Vec<_>, Vec<_>) =
            self.frames.into_iter().partition(|frame| frame.stack_pointer <= boundary);
        let calls = resolve(&inside);
        let Some(first) = calls.iter().position(|call| call.users_line.is_some()) else {
            let has_lines = resolve(&outside).iter().any(|call| call.users_line.is_some());
            let line = match self.panic_line {
                Some(line) => Some(format!("at {line}")),
                None if has_lines => None,
                None => Some(NO_DEBUG_INFO.into()),
            };
            return Origin { operation: backward_operation(&calls), line };
        };
        let mut lines: Vec<_> =
            calls.iter().filter_map(|call| call.users_line.as_deref()).collect();
        lines.dedup();
        lines.truncate(MOST_LINES);
        let callees = &calls[..first];
        Origin {
            operation: backward_operation(callees).or_else(|| called_operation(callees)),
            line: Some(format!("at {}", lines.join(", called from "))),
        }
    }
}

fn resolve(frames: &[Frame]) -> Vec<Call> {
    let folder = std::env::current_dir().unwrap_or_default();
    let show = |file: &Path| file.strip_prefix(&folder).unwrap_or(file).display().to_string();
    let mut calls = Vec::new();
    for frame in frames {
        backtrace::resolve(std::ptr::without_provenance_mut(frame.return_address), |symbol| {
            let function = symbol.name().map(|name| format!("{name:#}")).unwrap_or_default();
            let file = symbol.filename().filter(|file| is_users_file(&file.to_string_lossy()));
            // The optimizer leaves no line where it has merged the code of several.
            let users_line = file.map(|file| match symbol.lineno() {
                Some(line @ 1..) => format!("{}:{line}", show(file)),
                _ => format!("{}, in {}", show(file), short_name(&function)),
            });
            let is_in_standard_library = match symbol.filename() {
                Some(file) => is_standard_library_file(&file.to_string_lossy()),
                None => ["core::", "alloc::", "std::"]
                    .iter()
                    .any(|name| function.trim_start_matches('<').starts_with(name)),
            };
            calls.push(Call { function, users_line, is_in_standard_library });
        });
    }
    calls
}

/// The outermost of the `callees` that isn't the standard library's. There is none if the user's own
/// code panicked.
fn called_operation(callees: &[Call]) -> Option<String> {
    for Call { function, is_in_standard_library, .. } in callees.iter().rev() {
        if function.contains("::panicking::") || function.starts_with("nilas_core::base::panic::") {
            return None;
        }
        if !is_in_standard_library && !function.is_empty() {
            return Some(short_name(function));
        }
    }
    None
}

/// The step of Burn's autodiff that was running, such as `Interpolate::backward`.
fn backward_operation(calls: &[Call]) -> Option<String> {
    let is_step = |call: &&Call| call.function.contains("::Backward<");
    calls.iter().find(is_step).map(|call| short_name(&call.function))
}

/// Drops the modules, generic arguments, trait and closures from a function's symbol.
fn short_name(symbol: &str) -> String {
    static NOISE: LazyLock<Regex> = LazyLock::new(|| {
        let generics = r"(\w)<[^<>]*>|::<[^<>]*>$";
        let trait_or_closure = r" as [\w:]+>|::\{[^:]*\}";
        Regex::new(&format!("{generics}|{trait_or_closure}")).expect("the pattern is valid")
    });
    let mut name = symbol.to_owned();
    while NOISE.is_match(&name) {
        name = NOISE.replace_all(&name, "$1").into_owned();
    }
    let words = name.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    match words.filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
        [.., owner, method] if owner.starts_with(char::is_uppercase) => {
            format!("{owner}::{method}")
        }
        [.., function] => function.to_owned(),
        [] => symbol.to_owned(),
    }
}
