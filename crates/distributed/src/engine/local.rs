//! The built-in engine: collectives over the mesh.

use std::ops::AddAssign;

use burn::tensor::{DType, bf16};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use nilas_core::Result;

use super::HostEngine;
use super::mesh::{Inbox, Mesh};

/// Bytes that are exchanged at once. This bounds the scratch memory and keeps it in the cache.
const BUCKET: usize = 1 << 20;

impl HostEngine for Mesh {
    fn exchange(&mut self, purpose: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut all = vec![Vec::new(); self.ranks()];
        all[self.rank] = message.to_vec();
        self.swap(purpose, |_| message, all.iter_mut().map(Inbox::Any))?;
        Ok(all)
    }

    fn sum(&mut self, purpose: &str, values: &mut [u8], dtype: DType) -> Result<()> {
        match dtype {
            DType::F64 => sum(self, purpose, cast_slice_mut(values), |value: f64| value, |sum| sum),
            DType::BF16 => sum(self, purpose, cast_slice_mut(values), bf16::to_f32, bf16::from_f32),
            _ => sum(self, purpose, cast_slice_mut(values), |value: f32| value, |sum| sum),
        }
    }

    fn broadcast(&mut self, purpose: &str, values: &mut [u8], root: usize) -> Result<()> {
        for bucket in values.chunks_mut(BUCKET) {
            let mut inboxes: Vec<_> = (0..self.ranks()).map(|_| Inbox::Exact(&mut [])).collect();
            let own: &[u8] = match self.rank == root {
                true => bucket,
                false => {
                    inboxes[root] = Inbox::Exact(bucket);
                    &[]
                }
            };
            self.swap(purpose, |_| own, inboxes)?;
        }
        Ok(())
    }

    fn gather(
        &mut self,
        purpose: &str,
        group: usize,
        shard: &[u8],
        whole: &mut [u8],
    ) -> Result<()> {
        let first = self.rank - self.rank % group;
        let is_in_group = |peer: usize| (first..first + group).contains(&peer);
        whole[(self.rank - first) * shard.len()..][..shard.len()].copy_from_slice(shard);
        for (start, own) in (0..).step_by(BUCKET).zip(shard.chunks(BUCKET)) {
            let mut slots =
                whole.chunks_mut(shard.len()).map(|slot| &mut slot[start..][..own.len()]);
            let inbox = |peer| {
                Inbox::Exact(is_in_group(peer).then(|| slots.next()).flatten().unwrap_or_default())
            };
            let inboxes: Vec<_> = (0..self.ranks()).map(inbox).collect();
            self.swap(purpose, |peer| if is_in_group(peer) { own } else { &[] }, inboxes)?;
        }
        Ok(())
    }

    fn scatter(
        &mut self,
        purpose: &str,
        group: usize,
        (whole, dtype): (&[u8], DType),
        shard: &mut [u8],
    ) -> Result<()> {
        let call = (self, purpose, group);
        match dtype {
            DType::F64 => scatter(
                call,
                cast_slice(whole),
                cast_slice_mut(shard),
                |value: f64| value,
                |sum| sum,
            ),
            DType::BF16 => scatter(
                call,
                cast_slice(whole),
                cast_slice_mut(shard),
                bf16::to_f32,
                bf16::from_f32,
            ),
            _ => scatter(
                call,
                cast_slice(whole),
                cast_slice_mut(shard),
                |value: f32| value,
                |sum| sum,
            ),
        }
    }

    fn lost_a_peer(&self) -> bool {
        self.lost_a_peer
    }
}

/// Each rank sums one slice of each bucket, in the order of the ranks, and hands it to all. So
/// every rank gets the same bits.
fn sum<F: Pod, Wide: Copy + AddAssign>(
    mesh: &mut Mesh,
    purpose: &str,
    values: &mut [F],
    widen: impl Fn(F) -> Wide,
    narrow: impl Fn(Wide) -> F,
) -> Result<()> {
    let rank = mesh.rank;
    let ranks = mesh.ranks();
    let most = BUCKET / size_of::<F>();
    let mut parts = vec![vec![F::zeroed(); values.len().min(most).div_ceil(ranks)]; ranks];
    let mut sums = Vec::new();
    for mut bucket in values.chunks_mut(most) {
        let len = bucket.len();
        let cut = |rank: usize| {
            bucket
                .split_off_mut(..len * (rank + 1) / ranks - len * rank / ranks)
                .unwrap_or_default()
        };
        let mut slices: Vec<&mut [F]> = (0..ranks).map(cut).collect();
        let own = std::mem::take(&mut slices[rank]);
        let inboxes =
            parts.iter_mut().map(|part| Inbox::Exact(cast_slice_mut(&mut part[..own.len()])));
        mesh.swap(purpose, |peer| cast_slice(slices[peer]), inboxes)?;

        let addends =
            (0..ranks).map(|peer| if peer == rank { &*own } else { &parts[peer][..own.len()] });
        add_in_order(&mut sums, addends, &widen);
        own.iter_mut().zip(&sums).for_each(|(value, sum)| *value = narrow(*sum));
        mesh.swap(
            purpose,
            |_| cast_slice(own),
            slices.into_iter().map(|slice| Inbox::Exact(cast_slice_mut(slice))),
        )?;
    }
    Ok(())
}

fn add_in_order<'a, F: Pod, Wide: AddAssign>(
    sums: &mut Vec<Wide>,
    mut addends: impl Iterator<Item = &'a [F]>,
    widen: impl Fn(F) -> Wide,
) {
    sums.clear();
    sums.extend(addends.next().unwrap_or_default().iter().map(|value| widen(*value)));
    for addend in addends {
        sums.iter_mut().zip(addend).for_each(|(sum, value)| *sum += widen(*value));
    }
}

/// Each rank is sent its shard by all, and sums them in the order of the ranks.
fn scatter<F: Pod, Wide: Copy + AddAssign>(
    (mesh, purpose, group): (&mut Mesh, &str, usize),
    whole: &[F],
    shard: &mut [F],
    widen: impl Fn(F) -> Wide,
    narrow: impl Fn(Wide) -> F,
) -> Result<()> {
    let (rank, ranks, len) = (mesh.rank, mesh.ranks(), shard.len());
    let most = BUCKET / size_of::<F>();
    let mut parts = vec![vec![F::zeroed(); len.min(most)]; ranks];
    let mut sums = Vec::new();
    for (start, own) in (0..).step_by(most).zip(shard.chunks_mut(most)) {
        let count = own.len();
        let for_rank = |peer: usize| &whole[peer % group * len + start..][..count];
        let inboxes = parts.iter_mut().map(|part| Inbox::Exact(cast_slice_mut(&mut part[..count])));
        mesh.swap(purpose, |peer| cast_slice(for_rank(peer)), inboxes)?;
        let addends = (0..ranks)
            .map(|peer| if peer == rank { for_rank(rank) } else { &parts[peer][..count] });
        add_in_order(&mut sums, addends, &widen);
        own.iter_mut().zip(&sums).for_each(|(value, sum)| *value = narrow(*sum));
    }
    Ok(())
}
