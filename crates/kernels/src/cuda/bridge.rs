//! Reaches the memory under Burn's tensors, and makes tensors of memory.
//!
//! Burn's fusion thread spends several microseconds on any operation, even one that only makes or
//! drops a tensor. So a model's parameters cross together, in one.

use std::sync::{Arc, Mutex};

use burn::backend::{Cube, DispatchDevice, TensorMetadata};
use burn::tensor::{DType, Device, Int, Shape, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, OperationOutput, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, FusionBackend, FusionHandle, FusionTensor, get_client};
use burn_ir::TensorId;

use super::buffer::Buffer;
use super::ffi::memory::DeviceSlice;
use super::locks::lock;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result};

pub(super) type Fusion = <CubeBackend as FusionBackend>::FusionRuntime;

/// The memory of each tensor that Burn has computed.
pub(super) type Handles = HandleContainer<FusionHandle<Fusion>>;

/// These name those of our own operations in Burn's queue that a segment looks for.
pub(super) const LEASE: &str = "nilas_lease";
/// Ends a step whose kernels are to be queued in stages.
pub(super) const STAGES: &str = "nilas_stages";
/// Begins the part of a step that follows a graph break.
pub(super) const RESUME: &str = "nilas_resume";

pub(super) fn is_bridge_operation(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::Custom(custom) if custom.id.starts_with("nilas_"))
}

/// Queues an operation of our own on this thread's stream. Burn's fusion thread runs it by calling `work`.
pub(super) fn enqueue(
    gpu: usize,
    name: &'static str,
    [inputs, outputs]: [&[TensorIr]; 2],
    work: impl Fn(&mut Handles) + Send + Sync + 'static,
) -> Vec<FusionTensor<Fusion>> {
    enqueue_described(gpu, CustomOpIr::new(name, inputs, outputs), work)
}

/// As [`enqueue`], for an operation whose name holds its settings.
pub(super) fn enqueue_described(
    gpu: usize,
    description: CustomOpIr,
    work: impl Fn(&mut Handles) + Send + Sync + 'static,
) -> Vec<FusionTensor<Fusion>> {
    let client = get_client::<CubeBackend>(&cube_device(gpu));
    client.register(StreamId::current(), OperationIr::Custom(description), Work(work))
}

struct Work<F>(F);

impl<F> std::fmt::Debug for Work<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Nilas")
    }
}

impl<F: Fn(&mut Handles) + Send + Sync> Operation<Fusion> for Work<F> {
    fn execute(&self, handles: &mut Handles) -> std::result::Result<(), ExecutionError> {
        (self.0)(handles);
        Ok(())
    }
}

/// Takes the next of Burn's tensor ids, which count up over all threads and GPUs.
pub(super) fn new_id(gpu: usize) -> TensorId {
    get_client::<CubeBackend>(&cube_device(gpu)).create_empty_handle()
}

/// Has Burn run all that this thread has queued.
pub(super) fn drain(gpu: usize) -> Result<()> {
    let outcome = get_client::<CubeBackend>(&cube_device(gpu)).try_sync(|| ());
    outcome.map_err(|error| Error::from_burn(format!("{error:?}")))
}

pub(super) fn gpu_of(device: &CubeDevice) -> Option<usize> {
    match device {
        CubeDevice::Cuda(cuda) => Some(cuda.index),
        _ => None,
    }
}

pub(crate) fn index_of(device: &Device) -> Option<usize> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => gpu_of(device),
        _ => None,
    }
}

/// A dense Burn tensor whose address holds: CubeCL neither frees nor moves it meanwhile.
pub(crate) struct Lease {
    pub memory: DeviceSlice,
    pub tensor: CubeTensor,
    /// Whether nothing else refers to the memory, so that it may be written.
    pub exclusive: bool,
}

/// New memory from Burn's pool.
pub(super) fn allocate(device: &Device, shape: Shape, dtype: DType) -> Result<Arc<Lease>> {
    Ok(pin(vec![empty(cube_device(index_of(device).unwrap_or(0)), shape, dtype)])?.remove(0))
}

pub(super) fn cube_device(index: usize) -> CubeDevice {
    CubeDevice::Cuda(cubecl_cuda::CudaDevice { index })
}

pub(super) fn empty(device: CubeDevice, shape: Shape, dtype: DType) -> CubeTensor {
    let client = device.client();
    let handle = client.empty(shape.num_elements().max(1) * dtype.size());
    CubeTensor::new_contiguous(client, device, shape, handle, dtype)
}

pub(super) fn reshaped(tensor: CubeTensor, shape: &Shape) -> CubeTensor {
    if tensor.shape() == *shape {
        return tensor;
    }
    let CubeTensor { client, handle, device, dtype, .. } = into_contiguous(tensor);
    CubeTensor::new_contiguous(client, device, shape.clone(), handle, dtype)
}

pub(super) fn primitives(tensors: Vec<AnyTensor>) -> Result<Vec<FusionTensor<Fusion>>> {
    let primitive = |tensor: AnyTensor| {
        tensor.0.try_into_primitive::<Cube>().map_err(|error| Error::Invalid(format!("{error:?}")))
    };
    tensors.into_iter().map(primitive).collect()
}

/// The dense tensors under Burn's, of any kind.
pub(super) fn resolve(tensors: Vec<FusionTensor<Fusion>>) -> Result<Vec<CubeTensor>> {
    let Some(gpu) = tensors.first().and_then(|tensor| gpu_of(tensor.client.device())) else {
        return Ok(Vec::new());
    };
    let inputs: Vec<_> = tensors.into_iter().map(FusionTensor::into_ir).collect();
    let receipt = TensorIr::uninit(new_id(gpu), [1].into(), DType::F32);
    let resolved = Arc::new(Mutex::new(Vec::new()));
    let (wanted, receipt_id, found) = (inputs.clone(), receipt.id, resolved.clone());
    let receipt = enqueue(gpu, LEASE, [&inputs, &[receipt]], move |handles| {
        let dense = |input| into_contiguous(handles.get_float_tensor::<CubeBackend>(input));
        *lock(&found) = wanted.iter().map(dense).collect();
        let receipt = empty(cube_device(gpu), [1].into(), DType::F32);
        handles.register_float_tensor::<CubeBackend>(&receipt_id, receipt);
    })
    .output();
    drain(gpu)?;

    let tensors = std::mem::take(&mut *lock(&resolved));
    if tensors.is_empty() {
        // Burn skips an operation whose input failed, and reading its output tells why.
        AnyTensor(Tensor::from_primitive::<Cube>(receipt)).into_data()?;
        return Err(Error::Device("Burn didn't compute a tensor".into()));
    }
    Ok(tensors)
}

pub(super) fn pin(tensors: Vec<CubeTensor>) -> Result<Vec<Arc<Lease>>> {
    let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else {
        return Ok(Vec::new());
    };
    let pin_one = |tensor: CubeTensor| {
        let exclusive = tensor.handle.can_mut();
        let memory = DeviceSlice::of_tensor(&tensor)?;
        Ok(Arc::new(Lease { memory, tensor, exclusive }))
    };
    // On CubeCL's own thread, each lookup is a plain call.
    client
        .exclusive(move || tensors.into_iter().map(pin_one).collect())
        .map_err(Error::from_burn)?
}

impl Lease {
    /// For a tensor of floats.
    pub fn buffer(&self) -> Buffer {
        Buffer::new(self.memory.clone(), self.tensor.dtype.into())
    }

    pub fn whole(&self) -> AnyTensor {
        AnyTensor(Tensor::from_primitive::<Cube>(publish(vec![self.tensor.clone()]).remove(0)))
    }

    pub fn integers<const D: usize>(&self) -> Tensor<D, Int> {
        Tensor::from_primitive::<Cube>(publish(vec![self.tensor.clone()]).remove(0))
    }

    /// A tensor that shares the memory, from its `offset` in bytes on.
    pub fn part(&self, offset: usize, shape: Shape, dtype: DType) -> Self {
        let CubeTensor { client, handle, device, .. } = self.tensor.clone();
        let bytes = shape.num_elements() * dtype.size();
        let after = handle.size_in_used() - (offset + bytes) as u64;
        let handle = handle.offset_start(offset as u64).offset_end(after);
        let tensor = CubeTensor::new_contiguous(client, device, shape, handle, dtype);
        Self { memory: self.memory.part(offset, bytes), tensor, exclusive: false }
    }
}

/// Tensors of floats, each over all of a lease's memory.
pub(super) fn publish_as(leases: &[Arc<Lease>], shapes: &[Shape]) -> Vec<AnyTensor> {
    let tensors =
        leases.iter().zip(shapes).map(|(lease, shape)| reshaped(lease.tensor.clone(), shape));
    let published = publish(tensors.collect()).into_iter();
    published.map(|tensor| AnyTensor(Tensor::from_primitive::<Cube>(tensor))).collect()
}

/// Hands them all to Burn as the results of one operation.
pub(super) fn publish(tensors: Vec<CubeTensor>) -> Vec<FusionTensor<Fusion>> {
    let Some(gpu) = tensors.first().and_then(|tensor| gpu_of(&tensor.device)) else {
        return Vec::new();
    };
    let client = get_client::<CubeBackend>(&cube_device(gpu));
    let describe = |tensor: &CubeTensor| {
        TensorIr::uninit(client.create_empty_handle(), tensor.shape(), tensor.dtype)
    };
    let outputs: Vec<_> = tensors.iter().map(describe).collect();
    let named = Mutex::new(Vec::from_iter(outputs.iter().map(|output| output.id).zip(tensors)));
    enqueue(gpu, "nilas_publish", [&[], &outputs], move |handles| {
        for (id, tensor) in lock(&named).drain(..) {
            handles.register_float_tensor::<CubeBackend>(&id, tensor);
        }
    })
}

/// Drops the tensors. Those of one GPU go as the inputs of one operation.
pub fn drop_all(tensors: Vec<AnyTensor>) {
    let Some(gpu) = tensors.first().and_then(|tensor| index_of(&tensor.device())) else { return };
    let primitive = |tensor: AnyTensor| tensor.without_autodiff().0.try_into_primitive::<Cube>();
    let there = tensors.into_iter().filter(|tensor| index_of(&tensor.device()) == Some(gpu));
    let inputs: Vec<_> = there.flat_map(primitive).map(FusionTensor::into_ir).collect();
    enqueue(gpu, "nilas_drop", [&inputs, &[]], |_| {});
}
