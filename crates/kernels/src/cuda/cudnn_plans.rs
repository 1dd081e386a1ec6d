//! Finds and runs cuDNN's plans for channels-last convolutions.

use burn::tensor::FloatDType;
use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
use cudarc::cudnn::sys::cudnnDataType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendBehaviorNote_t as Behaviour, cudnnBackendHeurMode_t as Heuristic,
    cudnnBackendNumericalNote_t as Numerics,
};
use nilas_compile::Convolution;

use super::autotuner::Autotuner;
use super::buffer::{Buffer, bytes, pointer_or_null};
use super::conv_problem::{Direction, Operands, Problem};
use super::ffi::cudnn::{Cudnn, Descriptor, Setting};
use super::gpu::Gpu;
use super::imitation::Imitation;
use super::padding::Padding;
use super::scope::StreamScope;
use crate::base::error::{Error, Result};
use crate::base::geometry::{Dims, dense_strides, volume};

/// How many of the engines that cuDNN suggests are timed. Its first is often not the fastest.
const TRIALS: usize = 6;
/// Each heuristic, and whether engines that compile at run time or need much memory are passed over.
/// Those take seconds to try, so they are a last resort.
const ROUNDS: [(Heuristic, bool); 3] = [
    (Heuristic::CUDNN_HEUR_MODE_A, true),
    (Heuristic::CUDNN_HEUR_MODE_A, false),
    (Heuristic::CUDNN_HEUR_MODE_FALLBACK, false),
];
/// Identify the input, the filter and the output, or their gradients, to cuDNN.
const IDS: [i64; 3] = [1, 2, 3];

pub(super) struct Planner {
    cudnn: Cudnn,
}

pub(super) struct Plan {
    plan: Descriptor,
    workspace: usize,
    /// The round of [`ROUNDS`] that suggested it, and its place among the suggestions.
    pub origin: [usize; 2],
    pub padding: Option<Padding>,
    /// What the plan was made from, which cuDNN wants alive as long as it is.
    sources: Vec<Descriptor>,
}

impl Planner {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { cudnn: Cudnn::new(&gpu.stream)? })
    }

    pub fn execute(&self, scope: &mut StreamScope, plan: &Plan, buffers: Operands) -> Result<()> {
        match &plan.padding {
            Some(padding) => {
                padding.around(scope, buffers, |scope, buffers| self.call(scope, plan, buffers))
            }
            None => self.call(scope, plan, buffers),
        }
    }

    fn call(&self, scope: &mut StreamScope, plan: &Plan, buffers: Operands) -> Result<()> {
        let room = (plan.workspace > 0)
            .then(|| scope.allocate(plan.workspace.div_ceil(4), FloatDType::F32))
            .transpose()?;
        let (buffers, workspace) = (buffers.map(Buffer::pointer), [pointer_or_null(room.as_ref())]);
        let settings = [
            (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Setting::Integers(&IDS)),
            (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Setting::Pointers(&buffers)),
            (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Setting::Pointers(&workspace)),
        ];
        let buffers = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, &settings)?;
        self.cudnn.execute(&plan.plan, &buffers)
    }

    /// The fastest plan that gives the right result, and its milliseconds.
    pub fn fastest(
        &self,
        scope: &mut StreamScope,
        problem: Problem,
        autotuner: &Autotuner,
    ) -> Result<(f32, Plan)> {
        let Some(padding) = Padding::of(problem) else {
            return self.fastest_with(scope, problem, None, autotuner);
        };
        let direct = (!Imitation::NoUnevenPadding.is_on())
            .then(|| self.fastest_with(scope, problem, None, autotuner));
        match direct {
            // Some GPUs have fast engines only for even padding.
            Some(Ok(direct)) if problem.tuning.times() && scope.tilings(problem).is_empty() => {
                let padded = self.fastest_with(scope, padding.even, Some(padding), autotuner);
                Ok(padded.ok().filter(|padded| padded.0 < direct.0).unwrap_or(direct))
            }
            Some(Ok(direct)) => Ok(direct),
            _ => self.fastest_with(scope, padding.even, Some(padding), autotuner),
        }
    }

    fn fastest_with(
        &self,
        scope: &mut StreamScope,
        problem: Problem,
        padding: Option<Padding>,
        autotuner: &Autotuner,
    ) -> Result<(f32, Plan)> {
        let (graph, parts) = self.graph(problem)?;
        let roomy = (256 << 20)
            + bytes(volume(&problem.shape.input) + volume(&problem.shape.output), problem.dtype);
        let mut best = None::<(f32, Plan)>;
        let mut failure = None;
        for (round, (heuristic, choosy)) in ROUNDS.into_iter().enumerate() {
            let configs = suggestions(&graph, heuristic).into_iter().enumerate();
            let plans = configs
                .filter_map(|(place, config)| self.plan(config, problem, padding, [round, place]));
            for plan in plans.filter(|plan| !choosy || plan.workspace <= roomy).take(TRIALS) {
                if best.is_some() && !problem.tuning.times() {
                    break;
                }
                let run = |scope: &mut StreamScope, buffers: Operands| {
                    self.execute(scope, &plan, buffers)
                };
                match autotuner.time(scope, run) {
                    Ok(None) => tracing::debug!(?problem, "a cuDNN engine gave a wrong result"),
                    Ok(Some(time)) => {
                        tracing::trace!(?problem, time, plan.workspace, "timed a cuDNN engine");
                        if best.as_ref().is_none_or(|(best, _)| time < *best) {
                            best = Some((time, plan));
                        }
                    }
                    Err(error) => failure = Some(error),
                }
            }
            if let Some((milliseconds, mut plan)) = best {
                tracing::debug!(?problem, milliseconds, plan.workspace, "chose a cuDNN engine");
                plan.sources.extend([graph].into_iter().chain(parts));
                return Ok((milliseconds, plan));
            }
        }
        Err(failure
            .unwrap_or_else(|| Error::Device(format!("cuDNN has no sound engine for {problem:?}"))))
    }

    /// The plan that had this origin in an earlier run.
    pub fn recall(
        &self,
        problem: Problem,
        padding: Option<Padding>,
        origin @ [round, place]: [usize; 2],
    ) -> Option<Plan> {
        let problem = padding.map_or(problem, |padding| padding.even);
        let (graph, parts) = self.graph(problem).ok()?;
        let config = suggestions(&graph, ROUNDS.get(round)?.0).into_iter().nth(place)?;
        let mut plan = self.plan(config, problem, padding, origin)?;
        plan.sources.extend([graph].into_iter().chain(parts));
        Some(plan)
    }

    /// `None` for an engine that can't do the job here, or that would lose accuracy.
    fn plan(
        &self,
        config: Descriptor,
        problem: Problem,
        padding: Option<Padding>,
        origin: [usize; 2],
    ) -> Option<Plan> {
        let engine = config
            .children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
            .ok()?
            .pop()?;
        let [numerics, behaviour] = engine.notes().ok()?;
        let mut barred = vec![
            Numerics::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
            Numerics::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
        ];
        if problem.dtype == FloatDType::F32 && !problem.tuning.tf32 {
            barred.push(Numerics::CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        }
        if problem.tuning.deterministic {
            barred.push(Numerics::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
        }
        let compiles =
            behaviour.contains(&(Behaviour::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32));
        if barred.iter().any(|note| numerics.contains(&(*note as u32)))
            || (compiles && ROUNDS[origin[0]].1)
        {
            return None;
        }
        let settings = [
            (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Setting::Handle(&self.cudnn)),
            (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Setting::Descriptor(&config)),
        ];
        let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &settings).ok()?;
        let workspace = plan.integer(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE).ok()? as usize;
        Some(Plan { plan, workspace, origin, padding, sources: vec![config, engine] })
    }

    /// The operation graph, and the descriptors that it refers to.
    fn graph(
        &self,
        Problem { direction, shape, dtype, .. }: Problem,
    ) -> Result<(Descriptor, Vec<Descriptor>)> {
        let kernel = shape.kernel;
        let Convolution { stride, padding, dilation, groups } = shape.settings;
        // Frames that don't mix are a batch of images, for which cuDNN has more engines.
        let first_axis = usize::from(kernel[0] == 1 && stride[0] == 1 && padding[0] == (0, 0));
        let filter = [shape.outputs(), kernel[0], kernel[1], kernel[2], shape.inputs() / groups];
        let x = tensor(IDS[0], shape.input, first_axis, dtype)?;
        let w = tensor(IDS[1], filter, first_axis, dtype)?;
        let y = tensor(IDS[2], shape.output, first_axis, dtype)?;
        let spatial = |values: [usize; 3]| {
            values[first_axis..].iter().map(|&value| value as i64).collect::<Vec<_>>()
        };
        let [before, after] = [padding.map(|pad| pad.0), padding.map(|pad| pad.1)].map(spatial);
        let settings = [
            (CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Setting::DataType(CUDNN_DATA_FLOAT)),
            (CUDNN_ATTR_CONVOLUTION_CONV_MODE, Setting::Mode(CUDNN_CROSS_CORRELATION)),
            (CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Setting::Integers(&[3 - first_axis as i64])),
            (CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Setting::Integers(&before)),
            (CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Setting::Integers(&after)),
            (CUDNN_ATTR_CONVOLUTION_DILATIONS, Setting::Integers(&spatial(dilation))),
            (CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Setting::Integers(&spatial(stride))),
        ];
        let conv = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, &settings)?;
        let (kind, names) = match direction {
            Direction::Forward => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                ],
            ),
            Direction::InputGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
                ],
            ),
            Direction::FilterGradient => (
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                [
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                    CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
                ],
            ),
        };
        let values = [&x, &w, &y, &conv]
            .map(Setting::Descriptor)
            .into_iter()
            .chain([1.0, 0.0].map(Setting::Float));
        let operation = Descriptor::new(kind, &names.into_iter().zip(values).collect::<Vec<_>>())?;
        let settings = [
            (CUDNN_ATTR_OPERATIONGRAPH_OPS, Setting::Descriptor(&operation)),
            (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Setting::Handle(&self.cudnn)),
        ];
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &settings)?;
        Ok((graph, vec![operation, conv, x, w, y]))
    }
}

/// Engine configurations, the most promising first. A heuristic that fails suggests none.
fn suggestions(graph: &Descriptor, heuristic: Heuristic) -> Vec<Descriptor> {
    let settings = [
        (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Setting::Descriptor(graph)),
        (CUDNN_ATTR_ENGINEHEUR_MODE, Setting::Heuristic(heuristic)),
    ];
    let kind = CUDNN_BACKEND_ENGINECFG_DESCRIPTOR;
    Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, &settings)
        .and_then(|heuristic| heuristic.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, kind, 64))
        .inspect_err(|error| tracing::debug!(%error, "a cuDNN heuristic failed"))
        .unwrap_or_default()
}

/// cuDNN lists channels second, and reads the layout from the strides. With a `first_axis` of 1,
/// frames are folded into the batch.
fn tensor(id: i64, mut dims: Dims, first_axis: usize, dtype: FloatDType) -> Result<Descriptor> {
    if first_axis == 1 {
        dims[0] *= dims[1];
        dims[1] = 1;
    }
    let axes: Vec<_> = [0, 4].into_iter().chain(1 + first_axis..4).collect();
    let pick = |values: Dims| axes.iter().map(|&axis| values[axis] as i64).collect::<Vec<_>>();
    let data_type = match dtype {
        FloatDType::F16 => CUDNN_DATA_HALF,
        FloatDType::BF16 => CUDNN_DATA_BFLOAT16,
        _ => CUDNN_DATA_FLOAT,
    };
    let settings = [
        (CUDNN_ATTR_TENSOR_DATA_TYPE, Setting::DataType(data_type)),
        (CUDNN_ATTR_TENSOR_DIMENSIONS, Setting::Integers(&pick(dims))),
        (CUDNN_ATTR_TENSOR_STRIDES, Setting::Integers(&pick(dense_strides(dims)))),
        (CUDNN_ATTR_TENSOR_UNIQUE_ID, Setting::Integers(&[id])),
        (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Setting::Integers(&[32])),
    ];
    Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR, &settings)
}
