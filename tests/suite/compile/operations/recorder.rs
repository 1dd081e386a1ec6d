//! A backend that only records its operations. Under Burn's autodiff it gives the trace of a forward and
//! a backward pass, with no GPU.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::backend::{
    Autodiff, DTypeUsageSet, DeviceId, DeviceOps, DeviceSettings, ExecutionError, backend,
};
use burn::tensor::{BoolStore, DType, Shape, TensorData};
use burn_ir::{
    GraphBindings, GraphId, IrVisitorMut, OperationIr, TensorId, TensorIr, TensorStatus,
};
use burn_router::{BackendRouter, MultiBackendBridge, RouterChannel, RouterClient, RouterTensor};
use burn_std::future::DynFut;

use crate::compile::case::Case;

pub type Recorder = Autodiff<Plain>;
/// Autodiff spells some operations with others, so they appear only when recorded without it.
pub type Plain = BackendRouter<Tape>;

/// It is the router's channel, client, bridge and device all in one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tape;

thread_local!(static RECORDED: RefCell<Case> = RefCell::default());

impl Tape {
    /// Adds an operation that no method of a backend makes.
    pub fn push(operation: OperationIr) {
        RECORDED.with_borrow_mut(|case| case.operations.push(operation));
    }

    /// Takes what this thread has recorded. Only the `outputs` outlive the trace.
    pub fn take(outputs: &[TensorId]) -> Case {
        struct KeepAlive;
        impl IrVisitorMut for KeepAlive {
            fn visit_tensor_mut(&mut self, tensor: &mut TensorIr) {
                if tensor.status == TensorStatus::ReadWrite {
                    tensor.status = TensorStatus::ReadOnly;
                }
            }
        }
        let mut case = RECORDED.take();
        case.operations.iter_mut().for_each(|operation| operation.visit_mut(&mut KeepAlive));
        let made = case.operations.iter().flat_map(OperationIr::outputs);
        let drops: Vec<_> = made
            .filter(|tensor| !outputs.contains(&tensor.id))
            .map(|tensor| TensorIr { status: TensorStatus::ReadWrite, ..tensor.clone() })
            .map(OperationIr::Drop)
            .collect();
        case.operations.extend(drops);
        case
    }
}

impl RouterClient for Tape {
    type Device = Self;

    fn register_op(&self, operation: OperationIr) {
        if !matches!(operation, OperationIr::Init(_) | OperationIr::Drop(_)) {
            Self::push(operation);
        }
    }

    fn create_empty_handle(&self) -> TensorId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        TensorId::new(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    fn register_tensor_data(&self, data: TensorData) -> RouterTensor<Self> {
        let id = self.create_empty_handle();
        let tensor = RouterTensor::new(id, data.shape().clone(), data.dtype(), Self);
        RECORDED.with_borrow_mut(|case| case.inputs.insert(id, data));
        tensor
    }

    fn read_tensor_async(&self, _: TensorIr) -> DynFut<Result<TensorData, ExecutionError>> {
        panic!("an example must not read a tensor on the host")
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        Ok(())
    }

    fn flush(&self) {}

    fn device(&self) -> Self {
        Self
    }

    fn seed(&self, _: u64) {}

    fn dtype_usage(&self, _: DType) -> DTypeUsageSet {
        DTypeUsageSet::all()
    }

    fn register_and_execute_graph(&self, _: GraphId, _: Vec<OperationIr>, _: GraphBindings) {
        unreachable!("only Burn's fusion makes graphs")
    }

    fn execute_graph(&self, _: GraphId, _: GraphBindings) {
        unreachable!("only Burn's fusion makes graphs")
    }

    fn register_alias(&self, _: TensorId, _: TensorId) {
        unreachable!("only Burn's fusion makes aliases")
    }
}

impl RouterChannel for Tape {
    type Device = Self;
    type Bridge = Self;
    type Client = Self;

    fn name(_: &Self) -> String {
        "tape".into()
    }

    fn init_client(_: &Self) -> Self {
        Self
    }

    fn get_tensor_handle(_: &TensorIr, _: &Self) {}

    fn register_tensor(_: &Self, (): (), _: Shape, _: DType) -> RouterTensor<Self> {
        unreachable!("there is only one device")
    }
}

impl MultiBackendBridge for Tape {
    type TensorHandle = ();
    type Device = Self;

    fn change_backend_float((): (), _: Shape, _: &Self) {}

    fn change_backend_int((): (), _: Shape, _: &Self) {}

    fn change_backend_bool((): (), _: Shape, _: &Self) {}
}

impl backend::Device for Tape {
    fn to_id(&self) -> DeviceId {
        DeviceId::new(0, 0)
    }

    fn from_id(_: DeviceId) -> Self {
        Self
    }
}

impl DeviceOps for Tape {
    /// These are the types that a GPU uses.
    fn defaults(&self) -> DeviceSettings {
        DeviceSettings::new(DType::F32, DType::I32, DType::Bool(BoolStore::U8), Default::default())
    }
}
