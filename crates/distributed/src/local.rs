//! The built-in engine: collectives on host values over the mesh.

use std::ops::AddAssign;

use burn::tensor::{DType, Tensor, TensorData};
use bytemuck::{Pod, cast_slice, cast_slice_mut, pod_read_unaligned};
use nilas_core::{AnyTensor, Result, ensure};

use crate::mesh::Mesh;

/// Bytes that are exchanged at once. This bounds the scratch memory and keeps it in the cache.
const BUCKET: usize = 1 << 20;

fn on_host(
    tensor: Tensor<1>,
    operation: impl FnOnce(&mut [u8], DType) -> Result<()>,
) -> Result<Tensor<1>> {
    let (dtype, device) = (tensor.dtype(), tensor.device().without_autodiff());
    ensure!(matches!(dtype, DType::F32 | DType::F64), "collectives take f32 or f64, not {dtype:?}");
    let (mut bytes, shape, _) = AnyTensor::from(tensor).into_data()?.into_parts();
    operation(&mut bytes, dtype)?;
    Ok(Tensor::from_data(TensorData::from_bytes(bytes, shape, dtype), (&device, dtype)))
}

pub(crate) fn all_reduce(mesh: &mut Mesh, values: Tensor<1>) -> Result<Tensor<1>> {
    on_host(values, |bytes, dtype| match dtype {
        DType::F64 => sum::<f64>(mesh, cast_slice_mut(bytes)),
        _ => sum::<f32>(mesh, cast_slice_mut(bytes)),
    })
}

/// Each rank sums one slice of each bucket, in the order of the ranks, and hands it to all. So
/// every rank gets the same bits.
fn sum<F: Pod + AddAssign>(mesh: &mut Mesh, values: &mut [F]) -> Result<()> {
    let purpose = format!("a sum of {} f{}", values.len(), 8 * size_of::<F>());
    for bucket in values.chunks_mut(BUCKET / size_of::<F>()) {
        let (len, ranks) = (bucket.len(), mesh.ranks());
        let slice = |rank: usize| len * rank / ranks..len * (rank + 1) / ranks;
        let mut sums = vec![F::zeroed(); slice(mesh.rank).len()];
        for part in mesh.exchange(&purpose, |rank| cast_slice(&bucket[slice(rank)]))? {
            let addends = part.chunks_exact(size_of::<F>()).map(pod_read_unaligned::<F>);
            sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum += addend);
        }
        for (rank, part) in mesh.exchange(&purpose, |_| cast_slice(&sums))?.iter().enumerate() {
            cast_slice_mut(&mut bucket[slice(rank)]).copy_from_slice(part);
        }
    }
    Ok(())
}

pub(crate) fn broadcast(mesh: &mut Mesh, values: Tensor<1>, root: usize) -> Result<Tensor<1>> {
    on_host(values, |bytes, _| {
        let purpose = format!("{} bytes from rank {root}", bytes.len());
        for bucket in bytes.chunks_mut(BUCKET) {
            let own: &[u8] = if mesh.rank == root { bucket } else { &[] };
            let parts = mesh.exchange(&purpose, |_| own)?;
            bucket.copy_from_slice(&parts[root]);
        }
        Ok(())
    })
}
