//! The built-in engine: collectives on host values over the mesh.

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use nilas_core::Result;

use crate::mesh::Mesh;

/// Values that are exchanged at once. This bounds the scratch memory and keeps it in the cache.
const BUCKET: usize = 256 * 1024;

/// Each rank sums one slice of each bucket, in the order of the ranks, and hands it to all. So
/// every rank gets the same bits.
pub(crate) fn all_reduce(mesh: &mut Mesh, values: &mut [f32]) -> Result<()> {
    let purpose = format!("a sum of {} values", values.len());
    for bucket in values.chunks_mut(BUCKET) {
        let (len, ranks) = (bucket.len(), mesh.ranks());
        let slice = |rank: usize| len * rank / ranks..len * (rank + 1) / ranks;
        let mut sums = vec![0.0f32; slice(mesh.rank).len()];
        for part in mesh.exchange(&purpose, |rank| cast_slice(&bucket[slice(rank)]))? {
            let addends = part.chunks_exact(size_of::<f32>()).map(pod_read_unaligned::<f32>);
            sums.iter_mut().zip(addends).for_each(|(sum, addend)| *sum += addend);
        }
        for (rank, part) in mesh.exchange(&purpose, |_| cast_slice(&sums))?.iter().enumerate() {
            cast_slice_mut(&mut bucket[slice(rank)]).copy_from_slice(part);
        }
    }
    Ok(())
}

pub(crate) fn broadcast(mesh: &mut Mesh, values: &mut [f32], root: usize) -> Result<()> {
    let purpose = format!("{} values from rank {root}", values.len());
    for bucket in values.chunks_mut(BUCKET) {
        let own: &[f32] = if mesh.rank == root { bucket } else { &[] };
        let parts = mesh.exchange(&purpose, |_| cast_slice(own))?;
        cast_slice_mut(bucket).copy_from_slice(&parts[root]);
    }
    Ok(())
}
