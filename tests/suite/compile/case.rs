//! A trace with values for its inputs, and what Burn makes of it.

use std::collections::HashMap;

use burn::backend::Flex;
use burn::tensor::{DType, TensorData};
use burn_ir::{
    BackendIr, BaseOperationIr, CustomOpIr, GraphIr, HandleKind, OperationIr, TensorId, TensorIr,
    TensorStatus,
};
use burn_router::TensorInterpreter;
use nilas_compile::{SCOPE_EXIT, scope_entry};
use nilas_kernels::autocast;
use nilas_tests::Result;

pub type Values = HashMap<TensorId, TensorData>;

#[derive(Clone, Default)]
pub struct Case {
    pub operations: Vec<OperationIr>,
    pub inputs: Values,
}

impl Case {
    /// The tensors that outlive it.
    pub fn outputs(&self) -> Vec<TensorIr> {
        let ids = GraphIr::classify(&self.operations).outputs;
        let made = self.operations.iter().flat_map(OperationIr::outputs);
        made.filter(|tensor| ids.contains(&tensor.id)).map(readable).collect()
    }

    /// Gives the scopes that have `bf16` another type.
    pub fn with_half_type(mut self, dtype: DType) -> Self {
        let [old, new] = [DType::BF16, dtype].map(|dtype| scope_markers(dtype)[0].clone());
        self.operations.iter_mut().filter(|own| **own == old).for_each(|own| *own = new.clone());
        self
    }

    /// Runs it on a backend. `around` is given the part that queues the operations.
    pub fn interpret<B: BackendIr>(
        &self,
        device: B::Device,
        around: impl FnOnce(&mut dyn FnMut()) -> Result<()>,
    ) -> Result<Values> {
        let mut interpreter = TensorInterpreter::<B>::new(device);
        for (&id, data) in &self.inputs {
            interpreter.register_tensor_data_id(id, data.clone());
        }
        around(&mut || queue(&mut self.operations.iter(), &mut interpreter))?;
        let read = |tensor: TensorIr| {
            Ok((tensor.id, burn_std::future::block_on(interpreter.read_tensor_async(tensor))?))
        };
        self.outputs().into_iter().map(read).collect()
    }

    /// The value of every tensor. Flex widens some integer results, so each is given its type again.
    pub fn on_flex(&self) -> Result<Values> {
        let mut values = self.inputs.clone();
        for operation in
            self.operations.iter().filter(|operation| operation.outputs().next().is_some())
        {
            let inputs =
                operation.inputs().map(|tensor| (tensor.id, values[&tensor.id].clone())).collect();
            let alone = Case { operations: vec![operation.clone()], inputs };
            let mut results = alone.interpret::<Flex>(Default::default(), |queue| {
                queue();
                Ok(())
            })?;
            let typed = |tensor: &TensorIr| {
                Some((tensor.id, results.remove(&tensor.id)?.convert_dtype(tensor.dtype)))
            };
            values.extend(operation.outputs().filter_map(typed));
        }
        Ok(values)
    }
}

/// The operations that begin and end an autocast scope.
pub fn scope_markers(products: DType) -> [OperationIr; 2] {
    [scope_entry(products), SCOPE_EXIT]
        .map(|name| OperationIr::Custom(CustomOpIr::new(name, &[], &[])))
}

/// Queues the operations up to the end of the current autocast scope.
fn queue<B: BackendIr>(
    operations: &mut std::slice::Iter<OperationIr>,
    interpreter: &mut TensorInterpreter<B>,
) {
    while let Some(operation) = operations.next() {
        let name = match operation {
            OperationIr::Custom(custom) => &custom.id[..],
            _ => "",
        };
        let mut dtypes = [DType::F16, DType::BF16, DType::F32].into_iter();
        match dtypes.find(|&dtype| scope_entry(dtype) == name) {
            Some(dtype) => autocast(dtype.into(), || queue(operations, interpreter)),
            None if name == SCOPE_EXIT => return,
            None => register(operation, interpreter),
        }
    }
}

/// Burn's interpreter lacks casts between integers.
fn register<B: BackendIr>(operation: &OperationIr, interpreter: &mut TensorInterpreter<B>) {
    if let OperationIr::BaseInt(BaseOperationIr::Cast(op)) = operation
        && let HandleKind::Int(input) = interpreter.get_tensor(&op.input)
    {
        let output = HandleKind::Int(B::int_cast(input, op.out.dtype.into()));
        interpreter.register_tensor_to_device(op.out.id, output);
    } else {
        interpreter.register_op(operation.clone());
    }
}

pub fn readable(tensor: &TensorIr) -> TensorIr {
    TensorIr { status: TensorStatus::ReadOnly, ..tensor.clone() }
}

pub fn data_of(values: Vec<f64>, shape: &[usize], dtype: DType) -> TensorData {
    match dtype {
        DType::Bool(_) => {
            TensorData::new(values.iter().map(|&value| value != 0.0).collect(), shape.to_vec())
                .convert_dtype(dtype)
        }
        _ => TensorData::new(values, shape.to_vec()).convert_dtype(dtype),
    }
}

pub fn numbers(data: &TensorData) -> Vec<f64> {
    if data.num_elements() == 0 { Vec::new() } else { data.iter::<f64>().collect() }
}
