use std::sync::Arc;

use burn::tensor::{DType, Device, Tensor};
use nilas_kernels::AnyTensor;
use nilas_kernels::device::Layout;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::collective::{Activity, Collective, SingleRank, Transfer};
use crate::{Error, Result, ensure};

/// The ranks of a job, as one of them sees them. The default is a job of one.
///
/// All ranks make the same calls in the same order. If they don't, that is an error and no hang.
/// Results are outside any autodiff graph.
///
/// ```
/// use burn::tensor::{Device, Tensor};
///
/// let ranks = nilas_core::Ranks::default();
/// let sum = ranks.all_reduce(Tensor::<2>::ones([2, 3], &Device::flex()))?;
/// assert_eq!(sum.mean().into_scalar::<f32>(), ranks.world_size() as f32);
/// let names = ranks.all_gather_object(format!("rank {}", ranks.rank()))?;
/// let count = ranks.on_rank_zero(|| Ok(names.len()))?;
/// assert_eq!(count, ranks.world_size());
/// # Ok::<(), nilas_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Ranks(pub(crate) Arc<dyn Collective>);

impl Default for Ranks {
    fn default() -> Self {
        Self::new(SingleRank)
    }
}

impl Ranks {
    /// The ranks that `collective` connects.
    pub fn new(collective: impl Collective + 'static) -> Self {
        Self(Arc::new(collective))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of ranks, over all machines.
    pub fn world_size(&self) -> usize {
        self.0.world_size()
    }

    /// This process's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    /// The sum of a tensor over the ranks, the same to the bit on each. Half precision is summed in `f32`.
    pub fn all_reduce<const D: usize>(&self, tensor: Tensor<D>) -> Result<Tensor<D>> {
        self.transfer("all_reduce", tensor, None)
    }

    /// The `root` rank's tensor. The others give one of the same shape.
    pub fn broadcast<const D: usize>(&self, tensor: Tensor<D>, root: usize) -> Result<Tensor<D>> {
        self.check_root(root)?;
        self.transfer("broadcast", tensor, Some(root))
    }

    /// Each rank's tensor, in the order of the ranks. Their shapes may differ.
    pub fn all_gather<const D: usize>(&self, tensor: Tensor<D>) -> Result<Vec<Tensor<D>>> {
        self.check_agree(vec![format!("all_gather of {D} axes of {:?}", tensor.dtype())])?;
        let shapes = self.gather("the shapes of all_gather", tensor.dims().to_vec())?;
        let device = tensor.device();
        let dtype = tensor.dtype();
        let own = AnyTensor::from(tensor);
        let layouts: Vec<_> =
            shapes.into_iter().map(|dims| layout_for([dims.into()], dtype)).collect();
        let parts = self.share("all_gather", &layouts, vec![own], &device)?;
        parts.into_iter().map(|part| Ok(part.cast(dtype.into()).into_tensor()?)).collect()
    }

    /// Each rank's value, in the order of the ranks. All together may take 1 GiB.
    pub fn all_gather_object<T: Serialize + DeserializeOwned>(&self, value: T) -> Result<Vec<T>> {
        self.gather("all_gather_object", value)
    }

    /// Returns once all ranks have called it.
    pub fn barrier(&self) -> Result<()> {
        self.gather("a barrier", ()).map(drop)
    }

    /// Does `work` on rank 0 while the others wait, and gives all of them its result or its error.
    pub fn on_rank_zero<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcomes =
            self.gather("rank 0's result", Vec::from_iter((self.rank() == 0).then(work)))?;
        outcomes
            .into_iter()
            .flatten()
            .next()
            .unwrap_or_else(|| Err(Error::failed("rank 0 gave no result")))
    }

    /// Ends the job because of `error`, and returns the error to report. If another rank is to
    /// report, this process is ended instead, so that the job has one error.
    pub fn abort(&self, error: Error) -> Error {
        self.0.abort(error)
    }

    /// Tells the watchdog that this rank has come to `operation`.
    pub(crate) fn note(&self, step: u64, operation: &'static str) {
        self.0.note(Some(Activity { step, operation }));
    }

    pub(super) fn check_root(&self, root: usize) -> Result<()> {
        let ranks = self.world_size();
        ensure!(root < ranks, "there is no rank {root} in a job of {ranks}");
        Ok(())
    }

    fn transfer<const D: usize>(
        &self,
        purpose: &str,
        tensor: Tensor<D>,
        root: Option<usize>,
    ) -> Result<Tensor<D>> {
        let dims = tensor.dims();
        let dtype = tensor.dtype();
        let tensor = tensor.without_autodiff();
        let from = root.map(|root| format!(" from rank {root}")).unwrap_or_default();
        self.check_agree(vec![format!("{purpose} of {dims:?} of {dtype:?}{from}")])?;
        if dims.contains(&0) {
            return Ok(tensor);
        }
        let values = AnyTensor::from(tensor).widen().flatten();
        let result = self.0.start(purpose, vec![Transfer { values, root }])?()?.remove(0);
        Ok(AnyTensor::from(result.reshape(dims)).cast(dtype.into()).into_tensor()?)
    }

    /// Every rank's `value`, in the order of the ranks.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        value: T,
    ) -> Result<Vec<T>> {
        if self.world_size() == 1 {
            return Ok(vec![value]);
        }
        let message = rmp_serde::to_vec_named(&value).map_err(Error::failed)?;
        let read = |(rank, message): (usize, &Vec<u8>)| {
            rmp_serde::from_slice(message).map_err(|cause| {
                Error::failed(format!("rank {rank} sent another type for {purpose}: {cause}"))
            })
        };
        self.0.exchange(purpose, &message)?.iter().enumerate().map(read).collect()
    }

    /// All ranks' tensors, one rank's after another's. Each has its layout, and this one gives `own`.
    pub(crate) fn share(
        &self,
        purpose: &str,
        layouts: &[Layout],
        own: Vec<AnyTensor>,
        device: &Device,
    ) -> Result<Vec<AnyTensor>> {
        let mut own = Some(own);
        let rank = self.rank();
        let senders = || layouts.iter().enumerate().filter(|(_, layout)| layout.sizes().len() > 0);
        let transfers = senders().map(|(root, layout)| {
            let values = match own.take_if(|_| root == rank) {
                Some(own) => {
                    layout.accumulate(None, own.into_iter().map(Some).collect(), 1.0, device)?
                }
                None => layout.zeros(device),
            };
            Ok(Transfer::broadcast(values, root))
        });
        let flats = self.0.start(purpose, transfers.collect::<Result<_>>()?)?()?;
        let parts = senders().zip(flats).map(|((_, layout), flat)| layout.split(flat));
        Ok(parts.collect::<nilas_kernels::Result<Vec<_>>>()?.concat())
    }

    /// Ranks that differ in any of these would make different collective calls.
    pub(crate) fn check_agree(&self, facts: Vec<String>) -> Result<()> {
        let all = self.gather("what the ranks must agree on", facts)?;
        for (rank, facts) in all.iter().enumerate() {
            let longest = facts.len().max(all[0].len());
            if let Some(index) = (0..longest).find(|&index| facts.get(index) != all[0].get(index)) {
                let [first, other] = [&all[0], facts]
                    .map(|facts| facts.get(index).map_or("nothing more", String::as_str));
                return Err(Error::invalid(format!(
                    "the ranks differ: rank 0 has {first}, and rank {rank} has {other}"
                )));
            }
        }
        Ok(())
    }
}

/// A layout that holds tensors whose widest type is `dtype`.
pub(crate) fn layout_for(
    shapes: impl IntoIterator<Item = burn::tensor::Shape>,
    dtype: DType,
) -> Layout {
    let layout = Layout::new(shapes);
    if dtype == DType::F64 { layout.in_f64() } else { layout }
}
