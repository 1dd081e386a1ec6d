//! Turns a panic in the user's code into an error that gives its line.

use std::backtrace::Backtrace;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind};
use std::sync::Once;

use super::error::{Error, Result, is_users_file};

#[derive(Clone, Copy, PartialEq)]
enum Catcher {
    Nobody,
    Reporting,
    Silent,
}

thread_local! {
    /// Who will catch a panic on this thread. The panic hook has no other way to know.
    static CATCHER: Cell<Catcher> = const { Cell::new(Catcher::Nobody) };
    /// The user's line that led to the latest panic, which only the panic hook can see.
    static LINE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// The innermost frame in the user's code. A backtrace has lines only in a build with debug info.
fn users_line(panic: &PanicHookInfo) -> Option<String> {
    if let Some(location) = panic.location().filter(|location| is_users_file(location.file())) {
        return Some(format!("{}:{}", location.file(), location.line()));
    }
    let backtrace = Backtrace::force_capture().to_string();
    let places = backtrace.lines().filter_map(|line| line.trim_start().strip_prefix("at "));
    let mut places = places.map(|place| place.trim_start_matches("./"));
    let place = places.find(|place| place.contains(".rs:") && is_users_file(place))?;
    Some(place.rsplit_once(':')?.0.to_owned())
}

fn install_hook() {
    static INSTALLED: Once = Once::new();
    if std::thread::panicking() {
        return;
    }
    INSTALLED.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| match CATCHER.get() {
            Catcher::Nobody => earlier(panic),
            Catcher::Silent => {}
            Catcher::Reporting => {
                LINE.set(users_line(panic));
                earlier(panic);
            }
        }));
    });
}

fn catch<R>(catcher: Catcher, work: impl FnOnce() -> R) -> Result<R> {
    install_hook();
    let outer = CATCHER.replace(catcher);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CATCHER.set(outer);
    outcome.map_err(|payload| Error::from_panic(payload).at_line(LINE.take()))
}

/// What `work` returns, or its panic as an error.
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R> {
    catch(Catcher::Reporting, work)
}

/// Runs `work`, and returns a panic in it as an error.
pub fn guarded<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch_panic(work).flatten()
}

/// For trying the user's code on made-up input, where a panic is no fault and isn't printed.
pub(crate) fn try_quietly<R>(work: impl FnOnce() -> R) -> Option<R> {
    catch(Catcher::Silent, work).ok()
}

/// Fails from a function that can't return an error, such as a layer's `forward`. Under the trainer
/// the error keeps its kind; in a hand-written loop it is a panic with the error's message.
#[track_caller]
pub fn raise(error: Error) -> ! {
    match CATCHER.get() {
        Catcher::Nobody => panic!("{error}"),
        Catcher::Reporting | Catcher::Silent => std::panic::resume_unwind(Box::new(error)),
    }
}
