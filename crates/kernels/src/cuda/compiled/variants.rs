//! The programs of one sequence of operations, for each set of sizes that has come.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, Once, OnceLock};

use burn::tensor::Device;
use burn_ir::ScalarIr;
use lru::LruCache;
use nilas_compile::{Binding, ScalarHistory};

use super::families::{gets_own_kernels, note_changing_sizes};
use super::outline::{Operations, Outline, Sizes};
use super::plans_ahead::{PlansAhead, Ready};
use super::program::{Program, Settings, evict_long_plans, hash_of};
use super::report::notes;
use crate::base::error::{Error, Result};
use crate::cuda::locks::PerGpu;

const MOST_VARIANTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
/// Whole batches and an epoch's last one get kernels for their own sizes. Any others share theirs.
const FIXED_SIZES: usize = 2;
/// A model that runs one block at several resolutions has fewer sets of sizes than this.
const MANY_SIZES: usize = 8;
/// So many dropout rates or noise levels are constants of programs of their own, as a sweep's are.
const FIXED_RATES: usize = 4;
/// By so many rates, Burn's copies of a large step take a gigabyte.
const MANY_RATES: usize = 1000;

const RATES_LEAK: &str = "a dropout rate or a distribution's parameter has had 1,000 different \
    values. Burn keeps a copy of the step's operations for each, so the host's memory fills up and the \
    steps get slower. Draw from a fixed distribution, and scale or compare the result: see \"Steps that \
    change\" in docs/compile.md";

pub(super) struct Variant {
    pub outline: Outline,
    /// `None` if compiling failed.
    pub program: Option<Arc<Program>>,
    /// It is computed when a step is first recorded.
    pub operations_hash: OnceLock<u128>,
}

pub(super) struct Variants {
    operations: Arc<Operations>,
    by_sizes: LruCache<Sizes, Arc<Variant>>,
    history: ScalarHistory,
    /// Whether the first sizes get kernels of their own. The first graph decides that.
    has_own_kernels: Option<bool>,
    ahead: PlansAhead,
}

/// The segments that have the same operations, apart from their distributions' parameters.
struct Alike {
    count: usize,
    shared: Arc<Mutex<Variants>>,
}

/// `Operations` has no `Eq`, because of the floats in some layers' options.
#[derive(PartialEq, Hash)]
struct Key(Arc<Operations>);

impl Eq for Key {}

impl Variants {
    /// The variants for a new segment, and the one copy of its operations. Once a rate keeps changing,
    /// all further segments share their variants, in which the rate becomes a kernel's argument.
    pub fn of(gpu: Option<usize>, operations: Operations) -> (Arc<Operations>, Arc<Mutex<Self>>) {
        static ALIKE: PerGpu<HashMap<Key, Alike>> = PerGpu::new();
        let operations = Arc::new(operations);
        let Some(gpu) = gpu.filter(|_| operations.parameters > 0) else {
            return (operations.clone(), Self::new(operations));
        };
        let mut all = ALIKE.lock(gpu);
        let entry = all.entry(Key(operations));
        let operations = entry.key().0.clone();
        let alike =
            entry.or_insert_with(|| Alike { count: 0, shared: Self::new(operations.clone()) });
        alike.count += 1;
        if alike.count == MANY_RATES {
            notes(gpu).warning = Some(RATES_LEAK.into());
        }
        match alike.count <= FIXED_RATES {
            true => (operations.clone(), Self::new(operations)),
            false => (operations, alike.shared.clone()),
        }
    }

    fn new(operations: Arc<Operations>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            operations,
            by_sizes: LruCache::sparse(MOST_VARIANTS),
            history: ScalarHistory::default(),
            has_own_kernels: None,
            ahead: PlansAhead::default(),
        }))
    }

    /// Finds or compiles the variant for a run in the step of this number.
    pub fn get(
        &mut self,
        (gpu, device, step): (usize, &Device, u64),
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Result<Arc<Variant>> {
        if self.by_sizes.len() >= MANY_SIZES {
            note_changing_sizes(gpu, step);
        }
        let fits = |outline: &Outline| Binding::all_hold(&outline.bindings, scalars);
        if let Some(known) = self.by_sizes.get(sizes).filter(|known| fits(&known.outline)) {
            return Ok(known.clone());
        }
        let stale = self.by_sizes.pop(sizes);
        // The same operations at another place in a step don't count as other sizes.
        let is_at_same_place =
            |seen: &&Sizes| seen.ending == sizes.ending && seen.autocast == sizes.autocast;
        let mut seen: Vec<_> =
            self.by_sizes.iter().map(|(seen, _)| seen).filter(is_at_same_place).collect();
        let sizes_vary = seen.len() >= FIXED_SIZES;
        // Once sizes are kernels' arguments, so is each scalar that changes with them.
        let latest = self.by_sizes.peek_mru().filter(|_| sizes_vary).map(|(_, latest)| latest);
        let earlier = stale.iter().chain(latest).map(|known| &known.outline.bindings[..]);
        let bindings = self.history.bind(scalars, earlier);

        let (mut outline, program) = match self.ahead.take(sizes) {
            Some(Ready { outline, graph_hash, plan }) if fits(&outline) => {
                let settings = Settings::current(gpu, true)?;
                (outline, Program::with_plan(settings, device, graph_hash, || Ok(plan)))
            }
            _ => {
                if sizes_vary {
                    seen.push(sizes);
                    let options = Settings::current(gpu, true)?.options;
                    self.ahead.start(&seen, &self.operations, &bindings, options);
                }
                let (outline, graph) = Outline::new(&self.operations, sizes, bindings);
                let graph_hash = hash_of(&graph);
                let has_own_kernels = *(self.has_own_kernels)
                    .get_or_insert_with(|| gets_own_kernels(gpu, step, &graph, graph_hash));
                let settings = Settings::current(gpu, sizes_vary || !has_own_kernels)?;
                (outline, Program::with_hash(settings, device, &graph, graph_hash))
            }
        };
        match &program {
            Ok(_) => {}
            Err(error @ Error::OutOfMemory(_)) => return Err(error.clone()),
            // Burn would run the whole fit in f32, although installing the library is all that it takes.
            Err(error @ Error::Unavailable(_)) if outline.autocast.is_mixed() => {
                return Err(error.clone());
            }
            Err(error) => {
                static WARNED: Once = Once::new();
                let mixed = if outline.autocast.is_mixed() { " and in f32" } else { "" };
                let warning = format!(
                    "a step can't be compiled, so Burn runs it, much more slowly{mixed}: {error}"
                );
                WARNED.call_once(|| notes(gpu).warning = Some(warning));
                outline.fallback_names = vec!["a graph that failed to compile".into()];
            }
        }
        let variant =
            Arc::new(Variant { outline, program: program.ok(), operations_hash: OnceLock::new() });
        self.by_sizes.put(sizes.clone(), variant.clone());
        evict_long_plans(&mut self.by_sizes, |variant| {
            variant.program.as_ref().map_or(0, |program| program.plan.steps.len())
        });
        Ok(variant)
    }
}
