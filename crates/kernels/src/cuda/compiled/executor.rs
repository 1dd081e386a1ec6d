//! Runs a program's steps on our stream, and hands over to Burn around each of its fallbacks.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::tensor::{DType, Device};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::kernel::prng::random_uniform;
use burn_cubecl::tensor::CubeTensor;
use burn_ir::ScalarIr;
use nilas_compile::plan::{BufferId, Fallback, Place, Step};

use super::buffers::place_temporaries;
use super::calls::Calls;
use super::joined::Joined;
use super::program::Program;
use super::report::notes;
use crate::base::error::{Error, Result};
use crate::cuda::bridge::{self, Lease, cube_device};
use crate::cuda::ffi::memory::DeviceSlice;
use crate::cuda::locks::lock;
use crate::cuda::scope::StreamScope;

/// What cuDNN is told of its operands, which also covers the kernels' packs.
const ALIGNMENT: u64 = 32;

pub(super) type FallBack<'a> =
    &'a mut dyn FnMut(&Fallback, Vec<CubeTensor>) -> Result<Vec<CubeTensor>>;

/// A key for a tensor of random numbers. It takes one draw from Burn's generator, as the tensor
/// itself would, so seeding the device has its usual effect.
pub(super) fn draw_key(gpu: usize) -> CubeTensor {
    random_uniform([2].into(), &cube_device(gpu), -2e9, 2e9, DType::I32)
}

/// One of a program's inputs.
#[derive(Default)]
#[allow(clippy::large_enum_variant)] // Most are tensors, and each is moved once.
pub(super) enum Operand {
    Tensor(CubeTensor),
    /// It is aligned, as each part of a flat tensor is.
    Leased(Arc<Lease>),
    #[default]
    Nothing,
}

/// One run of a program.
pub(super) struct Execution {
    program: Arc<Program>,
    device: Device,
    scalars: Arc<[ScalarIr]>,
    /// For each buffer that Burn owns.
    tensors: Vec<Option<CubeTensor>>,
    /// For each buffer that has been located. It keeps Burn from reusing the memory.
    memory: Vec<Option<DeviceSlice>>,
    has_temporaries: bool,
    /// The inputs whose memory nothing else refers to.
    exclusive_inputs: HashSet<BufferId>,
    /// Memory of Burn's, whose work on it our stream has yet to be ordered after.
    new_leases: Option<Vec<Arc<Lease>>>,
    /// The steps that have been queued.
    done: usize,
    /// Buffers that are copied after the last step, each with its target.
    copies: Vec<(BufferId, DeviceSlice)>,
    /// The tensor that joined outputs are written in, and the element at which each starts.
    joined: Option<(Arc<Lease>, HashMap<BufferId, usize>)>,
}

impl Execution {
    pub fn new(
        program: &Arc<Program>,
        device: &Device,
        mut inputs: Vec<Operand>,
        scalars: &[ScalarIr],
    ) -> Result<Self> {
        let buffers = &program.plan.buffers;
        program.gpu.context.bind_to_thread()?;
        let (mut tensors, mut memory) = (vec![None; buffers.len()], vec![None; buffers.len()]);
        for (id, buffer) in buffers.iter().enumerate() {
            let Place::Input(number) = buffer.place else { continue };
            let is_output = buffer.last_use == usize::MAX;
            match std::mem::take(&mut inputs[number]) {
                Operand::Tensor(tensor)
                    if buffer.dtype.is_float() && tensor.dtype != buffer.dtype =>
                {
                    let [planned, given] = [buffer.dtype, tensor.dtype].map(|dtype| dtype.name());
                    let problem =
                        format!("a plan for a tensor of {planned} was given one of {given}");
                    return Err(Error::Device(problem));
                }
                Operand::Tensor(tensor) => tensors[id] = Some(tensor),
                Operand::Leased(lease) if is_output => tensors[id] = Some(lease.tensor.clone()),
                Operand::Leased(lease) => memory[id] = Some(lease.memory.clone()),
                Operand::Nothing => {}
            }
        }
        Ok(Self {
            program: program.clone(),
            device: device.clone(),
            scalars: scalars.into(),
            tensors,
            memory,
            has_temporaries: false,
            exclusive_inputs: HashSet::new(),
            new_leases: None,
            done: 0,
            copies: Vec::new(),
            joined: None,
        })
    }

    /// Makes the tensor that the `joined` outputs are written in.
    pub fn join(&mut self, joined: &Joined) -> Result<CubeTensor> {
        let whole = bridge::allocate(&self.device, [joined.len].into(), DType::F32)?;
        let buffers = &self.program.plan.buffers;
        let part =
            |id: BufferId, start| whole.memory.part(start * size_of::<f32>(), buffers[id].bytes());
        for (&id, &start) in &joined.starts {
            self.memory[id] = Some(part(id, start));
        }
        self.copies = joined.copies.iter().map(|&(id, start)| (id, part(id, start))).collect();
        self.joined = Some((whole.clone(), joined.starts.clone()));
        Ok(whole.tensor.clone())
    }

    /// Starts the run, and gives the program's outputs, in no particular shape. Nothing may read one before
    /// the execution has queued the steps that write it.
    pub fn start(&mut self, fall_back: FallBack) -> Result<Vec<CubeTensor>> {
        let program = self.program.clone();
        let plan = &program.plan;
        for (place, step) in plan.steps.iter().enumerate() {
            let Step::Fallback(step) = step else { continue };
            let buffers = self.locate_until(place)?;
            self.queue_until(place)?;
            self.release(&buffers);
            let operands = step.inputs.iter().map(|&input| self.tensor(input)).collect();
            self.done += 1;
            // Burn may then work in place.
            self.release(&step.inputs);
            for (&(_, buffer), result) in step.results.iter().zip(fall_back(step, operands)?) {
                self.tensors[buffer] = Some(result);
            }
        }
        self.locate_until(plan.steps.len())?;
        Ok(plan.outputs.iter().map(|&output| self.tensor(output)).collect())
    }

    /// Queues the steps up to `end`, or up to the last. Only the first call waits for other streams,
    /// so later steps run beside any transfer that has begun meanwhile.
    pub fn queue_until(&mut self, end: usize) -> Result<()> {
        let end = end.min(self.program.plan.steps.len());
        if end <= self.done {
            return Ok(());
        }
        self.program.gpu.context.bind_to_thread()?;
        let mut scope = StreamScope::on(self.program.gpu, &self.device);
        self.new_leases.take().map_or(Ok(()), |leases| scope.hold(&leases))?;
        let first = std::mem::replace(&mut self.done, end);
        let (program, scalars) = (&*self.program.clone(), &*self.scalars.clone());
        let steps = &program.plan.steps;
        let queue = |scope: &mut StreamScope, memory: &[Option<DeviceSlice>]| {
            Calls { program, memory, scalars }.queue(scope, &steps[first..end])
        };
        let may_capture =
            (first, end) == (0, steps.len()) && !notes(program.gpu.index).times_kernels;
        let mut capture = lock(&program.capture);
        match may_capture.then(|| capture.get(&mut scope, &program.plan, queue)).flatten() {
            Some(captured) => captured.run(&mut scope, &program.plan, &self.memory)?,
            None => {
                self.place_temporaries()?;
                queue(&mut scope, &self.memory)?;
            }
        }
        let copies = self.copies.iter().filter(|_| end == steps.len());
        scope.copy_all(copies.filter_map(|(id, target)| Some((self.memory[*id].as_ref()?, target))))
    }

    pub fn finish(mut self) -> Result<()> {
        self.queue_until(usize::MAX)
    }

    pub fn tensor(&self, buffer: BufferId) -> CubeTensor {
        if let Some((whole, starts)) = &self.joined
            && let Some(start) = starts.get(&buffer)
        {
            let shape = [self.program.plan.buffers[buffer].len].into();
            return whole.part(start * size_of::<f32>(), shape, DType::F32).tensor;
        }
        self.tensors[buffer].clone().expect("a plan writes a buffer before it reads it")
    }

    /// Lets go of those of the buffers that no further step uses.
    fn release(&mut self, buffers: &[BufferId]) {
        let done = self.done;
        for &buffer in
            buffers.iter().filter(|&&buffer| self.program.plan.buffers[buffer].last_use < done)
        {
            self.tensors[buffer] = None;
            self.memory[buffer] = None;
        }
    }

    fn place_temporaries(&mut self) -> Result<()> {
        let Program { gpu, plan, .. } = &*self.program;
        if !self.has_temporaries {
            let is_shared = |id: BufferId| {
                plan.buffers[id].place != Place::Tensor && !self.exclusive_inputs.contains(&id)
            };
            place_temporaries(plan, gpu, &mut self.memory, is_shared)?;
            self.has_temporaries = true;
        }
        Ok(())
    }

    /// Finds or allocates the buffers of the steps up to `end`, and returns them.
    pub fn locate_until(&mut self, end: usize) -> Result<Vec<BufferId>> {
        let Program { gpu, plan, .. } = &*self.program;
        let mut is_used = vec![false; plan.buffers.len()];
        plan.steps[self.done..end].iter().flat_map(Step::buffers).for_each(|id| is_used[id] = true);
        let buffers: Vec<_> = (0..is_used.len()).filter(|&id| is_used[id]).collect();
        let mut of_burn = Vec::new();
        let mut tensors = Vec::new();
        for &id in &buffers {
            let buffer = &plan.buffers[id];
            if buffer.place.is_temporary() {
                continue;
            }
            let is_part_of_another = self.memory[id].is_some() && self.tensors[id].is_none();
            if is_part_of_another {
                continue;
            }
            of_burn.push(id);
            tensors.push(match self.tensors[id].take().map(into_contiguous) {
                Some(tensor) if tensor.handle.offset_start.unwrap_or(0) % ALIGNMENT == 0 => tensor,
                Some(tensor) => into_contiguous(tensor.copy()),
                None => bridge::empty(cube_device(gpu.index), [buffer.len].into(), buffer.dtype),
            });
        }
        let leases = bridge::pin(tensors)?;
        for (id, lease) in of_burn.into_iter().zip(&leases) {
            if lease.exclusive && plan.buffers[id].place != Place::Tensor {
                self.exclusive_inputs.insert(id);
            }
            self.memory[id] = Some(lease.memory.clone());
            self.tensors[id] = Some(lease.tensor.clone());
        }
        self.new_leases = Some(leases);
        // A CUDA graph has an arena of its own, so a second one would double the step's memory.
        if !lock(&self.program.capture).is_ready() {
            self.place_temporaries()?;
        }
        Ok(buffers)
    }
}
