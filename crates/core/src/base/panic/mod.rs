//! Turns a panic in the user's code into an error that names the operation and the user's line.
//!
//! Burn reports a mistake by panicking inside its own code. So a panic hook records the call stack,
//! and the code that catches the panic looks for the user's frames in it. A healthy step pays nothing
//! for that.

mod advice;
#[allow(unsafe_code)]
mod ffi;
mod origin;
mod waiting_thread;

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, PanicHookInfo, catch_unwind};
use std::sync::Once;

pub(crate) use self::advice::is_half_type_mismatch;
use self::origin::Stack;
use self::waiting_thread::Registration;
use super::error::{Error, Result, panic_message};

#[derive(Clone, Copy, PartialEq)]
enum Catcher {
    Nobody,
    /// It finds the user's line, and the panic is printed too.
    Reporting,
    /// It finds the user's line, and nothing is printed.
    Quiet,
    /// It discards the panic.
    Silent,
}

thread_local! {
    /// Who will catch a panic on this thread. The panic hook has no other way to know.
    static CATCHER: Cell<Catcher> = const { Cell::new(Catcher::Nobody) };
    /// The stack address of the outermost catcher. The frames beyond it only started the trainer.
    static BOUNDARY: Cell<usize> = const { Cell::new(usize::MAX) };
    /// The call stack of the latest failure on this thread.
    static STACK: RefCell<Option<Stack>> = const { RefCell::new(None) };
}

fn record_stack(panic: &PanicHookInfo) {
    if matches!(CATCHER.get(), Catcher::Reporting | Catcher::Quiet) {
        STACK.set(Some(Stack::capture(panic.location())));
    } else if rayon::current_thread_index().is_some() {
        waiting_thread::record_stack(Stack::capture(panic.location()));
    }
}

fn install_hook() {
    static INSTALLED: Once = Once::new();
    if std::thread::panicking() {
        return;
    }
    INSTALLED.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if CATCHER.get() != Catcher::Silent {
                record_stack(panic);
            }
            if matches!(CATCHER.get(), Catcher::Nobody | Catcher::Reporting) {
                earlier(panic);
            }
        }));
    });
}

// Inlining would put the caller's own frame inside the boundary.
#[inline(never)]
fn catch<R>(
    catcher: Catcher,
    registration: Option<Registration>,
    work: impl FnOnce() -> R,
) -> Result<R> {
    install_hook();
    let outer = CATCHER.replace(catcher);
    if outer == Catcher::Nobody {
        BOUNDARY.set((&raw const outer).addr());
    }
    let outcome = catch_unwind(AssertUnwindSafe(work));
    CATCHER.set(outer);
    // The user's code may have caught a panic itself, and that stack must not explain a later one.
    let stack = STACK.take();
    outcome.map_err(|payload| {
        let stack = stack.or_else(|| registration?.take_stack());
        let origin = stack.map(|stack| stack.origin(BOUNDARY.get())).unwrap_or_default();
        advice::explain_second_backward(Error::from_failure(payload, origin.operation))
            .at_line(origin.line)
    })
}

/// Returns what `work` returns, or its panic as an error. Use it for the user's steps: it finds their
/// line even if Burn panicked on one of its worker threads.
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R> {
    catch(Catcher::Reporting, Registration::of_this_thread(), work)
}

/// Runs `work`, and returns a panic in it as an error.
pub fn guarded<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch(Catcher::Reporting, None, work).flatten()
}

/// As [`guarded`], but doesn't print the panic, nor any that `work` catches by itself.
pub(crate) fn guarded_quietly<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch(Catcher::Quiet, None, work).flatten()
}

/// Runs code that has no Rust of the user's in it, such as an imported graph. A panic there is Burn's
/// way to refuse a tensor, so only its message is kept.
pub fn with_plain_errors<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    let plain = |payload: Box<dyn std::any::Any + Send>| match payload.downcast::<Error>() {
        Ok(error) => *error,
        Err(other) => Error::failed(panic_message(&*other)),
    };
    catch(Catcher::Silent, None, || catch_unwind(AssertUnwindSafe(work)).map_err(plain)?).flatten()
}

/// Tries the user's code on made-up input, where a panic is no fault and isn't printed.
pub(crate) fn try_quietly<R>(work: impl FnOnce() -> R) -> Option<R> {
    catch(Catcher::Silent, None, work).ok()
}

/// Fails from a function that can't return an error, such as a layer's `forward`. Under the trainer
/// the error keeps its kind; in a hand-written loop it is a panic with the error's message.
#[track_caller]
pub fn raise(error: Error) -> ! {
    match CATCHER.get() {
        Catcher::Nobody => panic!("{error}"),
        Catcher::Reporting | Catcher::Quiet => STACK.set(Some(Stack::capture(None))),
        Catcher::Silent => {}
    }
    std::panic::resume_unwind(Box::new(error))
}
