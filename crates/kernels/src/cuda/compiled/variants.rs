//! The programs of one sequence of operations, for each set of sizes that has come.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Once, OnceLock};

use burn::tensor::Device;
use burn_ir::ScalarIr;
use nilas_compile::plan::Plan;
use nilas_compile::{Binding, Graph, ScalarHistory};

use super::families::{gets_own_kernels, note_changing_sizes};
use super::outline::{Operations, Outline, Sizes};
use super::parts::{Span, with_start_of};
use super::plan_cache::PlanCache;
use super::plans_ahead::{PlansAhead, Ready};
use super::program::{Program, Settings};
use super::relatives::FirstRun;
use super::report::notes;
use crate::base::error::{Error, Result};
use crate::cuda::locks::PerGpu;

/// The latest so many sets of sizes tell whether and how they change.
const RECENT_SIZES: usize = 64;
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

pub(super) enum Lookup {
    Known(Arc<Variant>),
    New(Box<Draft>),
}

/// A variant that has no program yet.
pub(super) struct Draft {
    outline: Outline,
    settings: Settings,
    work: Work,
}

enum Work {
    Graph(Graph),
    Plan(Plan),
}

impl Lookup {
    pub fn outline(&self) -> &Outline {
        match self {
            Self::Known(variant) => &variant.outline,
            Self::New(draft) => &draft.outline,
        }
    }

    /// Makes the plan if one is needed. Any thread may do that. A failure is left for `complete` to
    /// meet again, and to report.
    pub fn planned(mut self) -> Self {
        if let Self::New(draft) = &mut self
            && let Work::Graph(graph) = &draft.work
            && !Program::is_known(draft.settings, draft.outline.graph_hash)
            && let Ok(Ok(plan)) = catch_unwind(AssertUnwindSafe(|| draft.settings.compile(graph)))
        {
            draft.work = Work::Plan(plan);
        }
        self
    }
}

/// A span of a segment's operations, with its programs.
#[derive(Clone)]
pub(super) struct Part {
    pub span: Span,
    pub variants: Arc<Mutex<Variants>>,
}

impl Part {
    pub fn whole(operations: Arc<Operations>, variants: Arc<Mutex<Variants>>) -> Self {
        Self { span: Span::whole(operations), variants }
    }

    pub fn of_each(spans: Vec<Span>) -> Vec<Self> {
        let part = |span: Span| Self { variants: Variants::new(span.operations.clone()), span };
        spans.into_iter().map(part).collect()
    }
}

pub(super) struct Variants {
    operations: Arc<Operations>,
    by_sizes: PlanCache<Sizes, Arc<Variant>>,
    history: ScalarHistory,
    /// Whether the first sizes get kernels of their own. The first graph decides that.
    has_own_kernels: Option<bool>,
    ahead: PlansAhead,
    /// Two parts, once only the first has been seen to change its sizes.
    parts: Option<Vec<Part>>,
    has_run: bool,
}

/// The segments that have the same operations, apart from their distributions' parameters and the
/// amounts by which they pad or repeat.
#[derive(Default)]
struct Alike {
    /// The variants for the first few values of the parameters. All later values share the last.
    by_parameters: Vec<(Vec<ScalarIr>, Arc<Mutex<Variants>>)>,
    later_values: usize,
}

/// `Operations` has no `Eq`, because of the floats in some layers' options.
#[derive(PartialEq, Hash)]
struct Key(Arc<Operations>);

impl Eq for Key {}

impl Variants {
    /// The variants for a new segment, and the one copy of its operations. Once a rate keeps changing,
    /// all further segments share their variants, in which the rate becomes a kernel's argument.
    /// Segments that differ only in their amounts share them from the start, as other sizes do.
    pub fn of(
        gpu: Option<usize>,
        operations: Operations,
        parameters: &[ScalarIr],
    ) -> (Arc<Operations>, Arc<Mutex<Self>>) {
        static ALIKE: PerGpu<HashMap<Key, Alike>> = PerGpu::new();
        let operations = Arc::new(operations);
        let Some(gpu) = gpu else { return (operations.clone(), Self::new(operations)) };
        let mut all = ALIKE.lock(gpu);
        let entry = all.entry(Key(operations));
        let operations = entry.key().0.clone();
        let Alike { by_parameters, later_values } = entry.or_default();
        let mut place = by_parameters.iter().position(|(own, _)| own == parameters);
        if place.is_none() && by_parameters.len() <= FIXED_RATES {
            place = Some(by_parameters.len());
            by_parameters.push((parameters.to_vec(), Self::new(operations.clone())));
        }
        *later_values += usize::from(place.is_none());
        if place.is_none() && *later_values + FIXED_RATES + 1 == MANY_RATES {
            notes(gpu).warning = Some(RATES_LEAK.into());
        }
        (operations, by_parameters[place.unwrap_or(FIXED_RATES)].1.clone())
    }

    pub fn new(operations: Arc<Operations>) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            operations,
            by_sizes: PlanCache::default(),
            history: ScalarHistory::default(),
            has_own_kernels: None,
            ahead: PlansAhead::default(),
            parts: None,
            has_run: false,
        }))
    }

    pub fn has(&mut self, sizes: &Sizes) -> bool {
        self.by_sizes.get(sizes).is_some()
    }

    /// The two parts to run in place of the whole, if only its start has changing sizes.
    pub fn parts(&mut self, gpu: usize, sizes: &Sizes, scalars: &[ScalarIr]) -> Option<Vec<Part>> {
        let of_relative = self.learn_from_relative(gpu, sizes, scalars);
        let of_relative = of_relative.and_then(|run| with_start_of(&run, &self.operations, sizes));
        // If so many sets of sizes have all differed later on, further ones will too.
        if self.parts.is_none() && self.by_sizes.len() < MANY_SIZES {
            let earlier = self.by_sizes.iter().map(|(own, _)| own).chain(&of_relative).next()?;
            self.parts = Span::split_off_start(&self.operations, earlier, sizes).map(Part::of_each);
        }
        self.parts.clone()
    }

    /// Before the first run, it takes each scalar to vary that a similar segment didn't have.
    fn learn_from_relative(
        &mut self,
        gpu: usize,
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Option<Arc<FirstRun>> {
        if std::mem::replace(&mut self.has_run, true) {
            return None;
        }
        let (operations, sizes) = (self.operations.clone(), sizes.clone());
        let relative = FirstRun { operations, sizes, scalars: scalars.to_vec() }.relative(gpu)?;
        self.history = ScalarHistory::after(&relative.scalars, scalars);
        Some(relative)
    }

    /// Finds the variant for a run in the step of this number, or begins a new one.
    pub fn look_up(
        &mut self,
        (gpu, _, step): (usize, &Device, u64),
        sizes: &Sizes,
        scalars: &[ScalarIr],
    ) -> Result<Lookup> {
        if self.by_sizes.len() >= MANY_SIZES {
            note_changing_sizes(gpu, step);
        }
        let fits = |outline: &Outline| Binding::all_hold(&outline.bindings, scalars);
        if let Some(known) = self.by_sizes.get(sizes).filter(|known| fits(&known.outline)) {
            return Ok(Lookup::Known(known.clone()));
        }
        self.learn_from_relative(gpu, sizes, scalars);
        let stale = self.by_sizes.remove(sizes);
        if let Some(Ready { outline, plan }) = self.ahead.take(sizes)
            && fits(&outline)
        {
            let settings = Settings::current(gpu, true)?;
            return Ok(Lookup::New(Box::new(Draft { outline, settings, work: Work::Plan(plan) })));
        }
        // The same operations at another place in a step don't count as other sizes.
        let is_at_same_place =
            |seen: &&Sizes| seen.ending == sizes.ending && seen.autocast == sizes.autocast;
        let recent = self.by_sizes.iter().take(RECENT_SIZES).map(|(seen, _)| seen);
        let mut seen: Vec<_> = recent.filter(is_at_same_place).collect();
        let sizes_vary = seen.len() >= FIXED_SIZES;
        // Once sizes are kernels' arguments, so is each scalar that changes with them.
        let latest = self.by_sizes.iter().next().filter(|_| sizes_vary).map(|(_, latest)| latest);
        let earlier = stale.iter().chain(latest).map(|known| &known.outline.bindings[..]);
        let bindings = self.history.bind(scalars, earlier);
        if sizes_vary {
            seen.push(sizes);
            let options = Settings::current(gpu, true)?.options;
            self.ahead.start(&seen, &self.operations, &bindings, options);
        }
        let (outline, graph) = Outline::new(&self.operations, sizes, bindings);
        let has_own_kernels = *(self.has_own_kernels)
            .get_or_insert_with(|| gets_own_kernels(gpu, step, &graph, outline.graph_hash));
        let settings = Settings::current(gpu, sizes_vary || !has_own_kernels)?;
        Ok(Lookup::New(Box::new(Draft { outline, settings, work: Work::Graph(graph) })))
    }

    /// Compiles the variant that `look_up` has begun for these sizes, unless it has found one.
    pub fn complete(
        &mut self,
        (gpu, device, _): (usize, &Device, u64),
        sizes: &Sizes,
        lookup: Lookup,
    ) -> Result<Arc<Variant>> {
        let Draft { mut outline, settings, work } = match lookup {
            Lookup::Known(variant) => return Ok(variant),
            Lookup::New(draft) => *draft,
        };
        let program = Program::with_plan(settings, device, outline.graph_hash, || match work {
            Work::Graph(graph) => settings.compile(&graph),
            Work::Plan(plan) => Ok(plan),
        });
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
        let steps = variant.program.as_ref().map_or(0, |program| program.plan.steps.len());
        self.by_sizes.insert(sizes.clone(), variant.clone(), steps);
        Ok(variant)
    }
}
