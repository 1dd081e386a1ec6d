//! Remembers which parameters were loaded from a file, and which the trainer drew at random.
//!
//! A checkpoint may leave out a frozen weight only if the program can supply it again. The program
//! has never seen the values of a lazy parameter that the trainer initialized.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Tensor;

use crate::base::mutex::lock;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Drawn,
    Loaded,
}

/// A `Param` has no room for a mark, and weights are loaded before any trainer sees them.
static ORIGINS: LazyLock<Mutex<HashMap<ParamId, Origin>>> = LazyLock::new(Mutex::default);

/// Notes that these parameters have stored values, or will read them at their first use.
pub(crate) fn note_loaded(ids: impl IntoIterator<Item = ParamId>) {
    lock(&ORIGINS).extend(ids.into_iter().map(|id| (id, Origin::Loaded)));
}

/// Notes the parameters that are still lazy, before the trainer initializes them.
pub(crate) fn note_drawn(module: &impl Module) {
    struct Marker;
    impl ModuleVisitor for Marker {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if !param.is_initialized() && !was_loaded(param.id) {
                lock(&ORIGINS).insert(param.id, Origin::Drawn);
            }
        }
    }
    module.visit(&mut Marker);
}

/// Whether this parameter has been given stored values.
pub(crate) fn was_loaded(id: ParamId) -> bool {
    lock(&ORIGINS).get(&id) == Some(&Origin::Loaded)
}

/// Whether the trainer initialized this parameter, and nothing has been loaded into it since.
pub(crate) fn was_drawn(id: ParamId) -> bool {
    lock(&ORIGINS).get(&id) == Some(&Origin::Drawn)
}
