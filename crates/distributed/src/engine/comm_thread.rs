//! The thread that a host engine runs on, so that transfers go on beside the backward pass and a
//! wait for them can be given up.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use burn::tensor::{DType, Device, Tensor, TensorData};
use nilas_core::internal::ShardTransfer;
use nilas_core::{AnyTensor, Result, Transfer, ensure};

use super::HostEngine;
use crate::watch::Watch;

/// It returns whether the engine is still of use.
type Job = Box<dyn FnOnce(&mut dyn HostEngine, &Watch) -> bool + Send>;

pub(crate) struct CommThread(Sender<Job>);

impl CommThread {
    /// The engine is made on the thread. A failure there, or in any job, goes to `watch`.
    pub fn start(
        watch: &Arc<Watch>,
        open: impl FnOnce() -> Result<Box<dyn HostEngine>> + Send + 'static,
    ) -> Result<Self> {
        let (sender, jobs) = channel::<Job>();
        let watch = Arc::clone(watch);
        crate::spawn("comm", move || match open() {
            Err(error) => watch.record(error, false),
            Ok(mut engine) => {
                let _ = jobs.iter().all(|job| job(engine.as_mut(), &watch));
                // Closed sockets would tell the peers of a failure before its cause is known.
                std::mem::forget(engine);
            }
        })?;
        Ok(Self(sender))
    }

    pub fn send<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut dyn HostEngine) -> Result<T> + Send + 'static,
    ) -> Receiver<T> {
        let (sender, result) = channel();
        let _ = self.0.send(Box::new(move |engine, watch| {
            let outcome = work(engine).map_err(|error| watch.record(error, engine.lost_a_peer()));
            watch.state().beats += 1;
            outcome.map(|value| drop(sender.send(value))).is_ok()
        }));
        result
    }

    /// A GPU's tensor passes through the host.
    pub fn transfer(
        &self,
        purpose: &str,
        Transfer { values, root, .. }: Transfer,
    ) -> Result<(Receiver<TensorData>, impl FnOnce(TensorData) -> Tensor<1> + use<>)> {
        let dtype = values.dtype();
        let device = values.device().without_autodiff();
        let [len] = values.dims();
        ensure!(
            matches!(dtype, DType::F32 | DType::F64 | DType::BF16),
            "{dtype:?} can't be transferred"
        );
        let from = root.map(|root| format!(" from rank {root}")).unwrap_or_default();
        let purpose = format!("{purpose} ({len} of {dtype:?}{from})");
        let (mut bytes, shape, _) = AnyTensor::from(values).into_data()?.into_parts();
        let arrival = self.send(move |engine| {
            match root {
                None => engine.sum(&purpose, &mut bytes, dtype)?,
                Some(root) => engine.broadcast(&purpose, &mut bytes, root)?,
            }
            Ok(TensorData::from_bytes(bytes, shape, dtype))
        });
        Ok((arrival, move |data| Tensor::from_data(data, (&device, dtype))))
    }

    /// As [`transfer`](Self::transfer), among runs of `group` ranks.
    pub fn transfer_shards(
        &self,
        purpose: &str,
        group: usize,
        transfer: ShardTransfer,
    ) -> Result<(Receiver<TensorData>, Device)> {
        let (values, is_gather) = match transfer {
            ShardTransfer::AllGather(shard) => (shard, true),
            ShardTransfer::ReduceScatter(whole) => (whole, false),
        };
        let (dtype, device, [len]) =
            (values.dtype(), values.device().without_autodiff(), values.dims());
        let purpose = format!("{purpose} ({len} of {dtype:?} among {group})");
        let own = AnyTensor::from(values).into_data()?;
        let arrival = self.send(move |engine| {
            let result = TensorData::full_dtype(
                [if is_gather { len * group } else { len / group }],
                0.0,
                dtype,
            );
            let (mut bytes, shape, _) = result.into_parts();
            match is_gather {
                true => engine.gather(&purpose, group, own.as_bytes(), &mut bytes)?,
                false => engine.scatter(&purpose, group, (own.as_bytes(), dtype), &mut bytes)?,
            }
            Ok(TensorData::from_bytes(bytes, shape, dtype))
        });
        Ok((arrival, device))
    }
}
