//! Reaches the memory under Burn's tensors, and makes tensors of memory.

use std::any::Any;
use std::sync::{Arc, Mutex};

use burn::backend::{Cube, DispatchDevice, TensorMetadata};
use burn::tensor::{DType, Device, Int, Shape, Tensor};
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeBackend, CubeDevice};
use burn_fusion::custom::{
    CustomOpIr, HandleContainer, Operation, OperationIr, OperationOutput, StreamId, TensorIr,
};
use burn_fusion::{ExecutionError, FusionBackend, FusionHandle, NoOp, get_client};
use burn_ir::{BackendIr, InitOperationIr};
use cubecl_cuda::CudaRuntime;
use cubecl_runtime::runtime::Runtime;

use super::ffi::Address;
use super::gpu::lock;
use crate::AnyTensor;
use crate::error::{Error, Result};

type Fusion = <CubeBackend as FusionBackend>::FusionRuntime;

pub(crate) fn index_of(device: &Device) -> Option<usize> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(CubeDevice::Cuda(cuda)) => Some(cuda.index),
        _ => None,
    }
}

/// A dense Burn tensor whose address holds: CubeCL neither frees nor moves it meanwhile.
pub(crate) struct Lease {
    pub address: Address,
    pub tensor: CubeTensor,
    /// Whether nothing else refers to the memory, so that it may be written.
    pub exclusive: bool,
    _guard: Mutex<Box<dyn Any + Send>>,
}

/// New memory from Burn's pool.
pub(super) fn allocate(device: &Device, shape: Shape, dtype: DType) -> Result<Arc<Lease>> {
    let device = CubeDevice::Cuda(cubecl_cuda::CudaDevice { index: index_of(device).unwrap_or(0) });
    Ok(pin(vec![empty(device, shape, dtype)])?.remove(0))
}

fn empty(device: CubeDevice, shape: Shape, dtype: DType) -> CubeTensor {
    let client = device.client();
    let handle = client.empty(shape.num_elements().max(1) * dtype.size());
    CubeTensor::new_contiguous(client, device, shape, handle, dtype)
}

/// Has Burn queue all that the tensors wait for, and leases them. However many they are, that
/// takes two round trips to Burn's threads.
pub(super) fn lease(tensors: Vec<AnyTensor>) -> Result<Vec<Arc<Lease>>> {
    let primitive = |tensor: AnyTensor| tensor.0.try_into_primitive::<Cube>();
    let tensors = tensors.into_iter().map(primitive).collect::<std::result::Result<Vec<_>, _>>();
    let tensors = tensors.map_err(|error| Error::Invalid(format!("{error:?}")))?;
    let Some(client) = tensors.first().map(|tensor| tensor.client.clone()) else {
        return Ok(Vec::new());
    };

    let inputs: Vec<_> = tensors.into_iter().map(|tensor| tensor.into_ir()).collect();
    let receipt = TensorIr::uninit(client.create_empty_handle(), [1].into(), DType::F32);
    let operation = CustomOpIr::new("nilas_lease", &inputs, std::slice::from_ref(&receipt));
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
    pin(tensors)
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

fn pin(tensors: Vec<CubeTensor>) -> Result<Vec<Arc<Lease>>> {
    let client = tensors[0].client.clone();
    let pin_one = |tensor: CubeTensor| {
        let exclusive = tensor.handle.can_mut();
        let guard =
            tensor.client.get_resource::<<CudaRuntime as Runtime>::Server>(tensor.handle.clone());
        let guard = guard.map_err(Error::from_burn)?;
        let address = guard.resource().ptr;
        Ok(Arc::new(Lease { address, tensor, exclusive, _guard: Mutex::new(Box::new(guard)) }))
    };
    // On CubeCL's own thread, each lookup is a plain call.
    client
        .exclusive(move || tensors.into_iter().map(pin_one).collect())
        .map_err(Error::from_burn)?
}

impl Lease {
    pub fn whole(&self) -> AnyTensor {
        publish(self.tensor.clone())
    }

    pub fn integers<const D: usize>(&self) -> Tensor<D, Int> {
        Tensor::from_primitive::<Cube>(register(self.tensor.clone()))
    }

    /// A tensor that shares the memory from `offset` bytes on.
    pub fn part(&self, offset: usize, shape: Shape, dtype: DType) -> AnyTensor {
        let CubeTensor { client, handle, device, .. } = self.tensor.clone();
        let after = handle.size_in_used() - (offset + shape.num_elements() * dtype.size()) as u64;
        let handle = handle.offset_start(offset as u64).offset_end(after);
        publish(CubeTensor::new_contiguous(client, device, shape, handle, dtype))
    }
}

fn publish(tensor: CubeTensor) -> AnyTensor {
    AnyTensor(Tensor::from_primitive::<Cube>(register(tensor)))
}

fn register(tensor: CubeTensor) -> burn_fusion::FusionTensor<Fusion> {
    let client = get_client::<CubeBackend>(&tensor.device);
    let (shape, dtype) = (tensor.shape(), tensor.dtype);
    let handle = CubeBackend::float_tensor_handle(tensor);
    let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
    let tensor =
        client.register(StreamId::current(), OperationIr::Init(init), NoOp::<CubeBackend>::new());
    tensor.output()
}
