//! Remembers where the values of parameters came from: a file, the trainer's random draw, or a fit.
//!
//! A checkpoint may leave out a frozen weight only if the program can supply it again. The program
//! has never seen the values of a lazy parameter that the trainer initialized, and can't make those
//! of an earlier fit without training again.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

use crate::base::mutex::lock;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Drawn,
    Loaded,
}

#[derive(Clone, Copy, Default)]
struct Origin {
    source: Option<Source>,
    /// A hash of the values with which its first fit began. Clones share an id, so only the values
    /// tell whether this one has been trained.
    first_hash: Option<u64>,
}

/// A `Param` has no room for a mark, and weights are loaded before any trainer sees them.
static ORIGINS: LazyLock<Mutex<HashMap<ParamId, Origin>>> = LazyLock::new(Mutex::default);

fn origin_of(id: ParamId) -> Origin {
    lock(&ORIGINS).get(&id).copied().unwrap_or_default()
}

/// Notes that these parameters have stored values, or will read them at their first use.
pub(crate) fn note_loaded(ids: impl IntoIterator<Item = ParamId>) {
    let mut origins = lock(&ORIGINS);
    for id in ids {
        origins.entry(id).or_default().source = Some(Source::Loaded);
    }
}

/// Notes the parameters that are still lazy, before the trainer initializes them.
pub(crate) fn note_drawn(module: &impl Module) {
    struct Marker;
    impl ModuleVisitor for Marker {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if !param.is_initialized() {
                lock(&ORIGINS).entry(param.id).or_default().source.get_or_insert(Source::Drawn);
            }
        }
    }
    module.visit(&mut Marker);
}

/// Notes the hash of the values with which a fit begins to train this parameter.
pub(crate) fn note_fit(id: ParamId, hash: u64) {
    lock(&ORIGINS).entry(id).or_default().first_hash.get_or_insert(hash);
}

/// Whether this parameter has been given stored values.
pub(crate) fn was_loaded(id: ParamId) -> bool {
    origin_of(id).source == Some(Source::Loaded)
}

/// Whether the trainer initialized this parameter, and nothing has been loaded into it since.
pub(crate) fn was_drawn(id: ParamId) -> bool {
    origin_of(id).source == Some(Source::Drawn)
}

/// Whether this parameter, whose values now have this hash, began an earlier fit with other values.
pub(crate) fn was_trained(id: ParamId, hash: u64) -> bool {
    origin_of(id).first_hash.is_some_and(|first| first != hash)
}
