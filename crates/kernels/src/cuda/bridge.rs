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
use burn_fusion::{ExecutionError, FusionBackend, FusionHandle, FusionTensor, NoOp, get_client};
use burn_ir::TensorId;

use super::buffer::Buffer;
use super::ffi::memory::DeviceSlice;
use super::locks::lock;
use crate::base::any_tensor::AnyTensor;
use crate::base::error::{Error, Result};

pub(super) type Fusion = <CubeBackend as FusionBackend>::FusionRuntime;

/// The names of our own operations in Burn's queue.
pub(super) const LEASE: &str = "nilas_lease";
pub(super) const STEP: &str = "nilas_step";
/// Ends a step whose kernels are to be queued in stages.
pub(super) const STAGES: &str = "nilas_stages";
/// Begins the part of a step that follows a graph break.
pub(super) const RESUME: &str = "nilas_resume";
const PUBLISH: &str = "nilas_publish";
const DROP: &str = "nilas_drop";
/// Makes a tensor that has no memory, for code that is only traced.
pub(super) const PLACEHOLDER: &str = "nilas_placeholder";

pub(super) fn is_bridge_operation(operation: &OperationIr) -> bool {
    matches!(operation, OperationIr::Custom(custom) if [LEASE, STEP, STAGES, RESUME, PUBLISH, DROP, PLACEHOLDER].contains(&&custom.id[..]) || custom.id.starts_with(nilas_compile::marker::PREFIX))
}

pub(crate) fn index_of(device: &Device) -> Option<usize> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(cuda)) => Some(cuda.index),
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
    let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else {
        return Ok(Vec::new());
    };

    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
    let receipt = TensorIr::uninit(client.create_empty_handle(), [1].into(), DType::F32);
    let operation = CustomOpIr::new(LEASE, &inputs, std::slice::from_ref(&receipt));
    let resolved = Arc::default();
    let resolve = Resolve { inputs, receipt, resolved: Arc::clone(&resolved) };
    let receipt =
        client.register(StreamId::current(), OperationIr::Custom(operation), resolve).output();
    client.try_sync(|| ()).map_err(|error| Error::from_burn(format!("{error:?}")))?;

    let tensors = std::mem::take(&mut *lock(&resolved));
    if tensors.is_empty() {
        // Burn skips an operation whose input failed, and reading its output tells why.
        AnyTensor(Tensor::from_primitive::<Cube>(receipt)).into_data()?;
        return Err(Error::Device("Burn didn't compute a tensor".into()));
    }
    Ok(tensors)
}

#[derive(Debug)]
struct Resolve {
    inputs: Vec<TensorIr>,
    receipt: TensorIr,
    resolved: Arc<Mutex<Vec<CubeTensor>>>,
}

impl Operation<Fusion> for Resolve {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<Fusion>>,
    ) -> std::result::Result<(), ExecutionError> {
        let dense = |input| into_contiguous(handles.get_float_tensor::<CubeBackend>(input));
        let tensors: Vec<_> = self.inputs.iter().map(dense).collect();
        let receipt = empty(tensors[0].device.clone(), [1].into(), DType::F32);
        handles.register_float_tensor::<CubeBackend>(&self.receipt.id, receipt);
        *lock(&self.resolved) = tensors;
        Ok(())
    }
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
    let Some(first) = tensors.first() else { return Vec::new() };
    let client = get_client::<CubeBackend>(&first.device);
    let describe = |tensor: &CubeTensor| {
        TensorIr::uninit(client.create_empty_handle(), tensor.shape(), tensor.dtype)
    };
    let outputs: Vec<_> = tensors.iter().map(describe).collect();
    let operation = OperationIr::Custom(CustomOpIr::new(PUBLISH, &[], &outputs));
    let named = outputs.iter().map(|output| output.id).zip(tensors).collect();
    client.register(StreamId::current(), operation, Publish(Mutex::new(named)))
}

#[derive(Debug)]
struct Publish(Mutex<Vec<(TensorId, CubeTensor)>>);

impl Operation<Fusion> for Publish {
    fn execute(
        &self,
        handles: &mut HandleContainer<FusionHandle<Fusion>>,
    ) -> std::result::Result<(), ExecutionError> {
        for (id, tensor) in lock(&self.0).drain(..) {
            handles.register_float_tensor::<CubeBackend>(&id, tensor);
        }
        Ok(())
    }
}

/// Drops the tensors. Those of one GPU go as the inputs of one operation.
pub fn drop_all(tensors: Vec<AnyTensor>) {
    let Some(gpu) = tensors.first().and_then(|tensor| index_of(&tensor.device())) else { return };
    let primitive = |tensor: AnyTensor| tensor.without_autodiff().0.try_into_primitive::<Cube>();
    let there = tensors.into_iter().filter(|tensor| index_of(&tensor.device()) == Some(gpu));
    let tensors: Vec<_> = there.flat_map(primitive).collect();
    let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else { return };
    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
    let operation = OperationIr::Custom(CustomOpIr::new(DROP, &inputs, &[]));
    client.register(StreamId::current(), operation, NoOp::<CubeBackend>::new());
}
