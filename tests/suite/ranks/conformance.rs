//! One suite for every engine.

use burn::module::Param;
use burn::optim::GradientsParams;
use burn::tensor::{FloatDType, Tensor, TensorData};
use nilas_core::Error;
use nilas_distributed::Group;
use nilas_tests::{Need, Result, Suite, assert_fails, mpiexec, program, run};

use super::{launch, on_cpus, on_gpu, training};
use crate::support::{assert_close, values};

pub fn register(suite: &mut Suite) {
    suite.program(conform);
    suite.test(the_built_in_engine_conforms);
    suite.test_with(&[Need::OpenMpi], open_mpi_conforms);
    suite.test_with(&[Need::Mpich], mpich_conforms);
    suite.test_with(&[Need::Gpu], nccl_conforms_on_two_ranks);
    suite.test_with(&[Need::Gpu], nccl_conforms_on_three_ranks);
    suite.test_with(&[Need::Gpu], the_built_in_engine_conforms_with_gpu_tensors);
}

#[track_caller]
pub fn assert_conforms(outcome: nilas_tests::Outcome, ranks: usize) {
    assert!(
        outcome.stdout.contains(&format!("{ranks} ranks conform")) && outcome.status == 0,
        "{outcome}"
    );
}

fn the_built_in_engine_conforms() -> Result<()> {
    [2, 3].into_iter().try_for_each(|ranks| {
        run(&mut on_cpus(conform, ranks)).map(|outcome| assert_conforms(outcome, ranks))
    })
}

fn mpi_conforms(mpi: Need) -> Result<()> {
    [2, 3].into_iter().try_for_each(|ranks| {
        run(&mut mpiexec(mpi, ranks, &program(conform)))
            .map(|outcome| assert_conforms(outcome, ranks))
    })
}

fn open_mpi_conforms() -> Result<()> {
    mpi_conforms(Need::OpenMpi)
}

fn mpich_conforms() -> Result<()> {
    mpi_conforms(Need::Mpich)
}

fn nccl_conforms_on_two_ranks() -> Result<()> {
    for blocking in ["1", "0"] {
        assert_conforms(run(on_gpu(conform, 2).env("NCCL_COMM_BLOCKING", blocking))?, 2);
    }
    Ok(())
}

fn nccl_conforms_on_three_ranks() -> Result<()> {
    run(&mut on_gpu(conform, 3)).map(|outcome| assert_conforms(outcome, 3))
}

fn the_built_in_engine_conforms_with_gpu_tensors() -> Result<()> {
    run(on_gpu(conform, 2).env("ENGINE", "local")).map(|outcome| assert_conforms(outcome, 2))
}

pub fn conform() -> Result<()> {
    let group = launch()?;
    sums(&group)?;
    copies(&group)?;
    messages(&group)?;
    modules(&group)?;
    training::conform(&group)?;
    group.barrier()?;
    if group.rank() == 0 {
        println!("{} ranks conform", group.world_size());
    }
    Ok(())
}

fn ramp(group: &Group, len: usize, value: impl Fn(f32) -> f32) -> Tensor<1> {
    let values = (0..len).map(|index| value((index % 1021) as f32)).collect();
    Tensor::from_data(TensorData::new(values, [len]), group.device())
}

fn sums(group: &Group) -> Result<()> {
    let own = group.rank() as f32;
    let ranks = group.world_size() as f32;
    for len in [1, 2, 5, 1000, 700_001] {
        let kept = ramp(group, len, |x| x + own);
        let sum = group.all_reduce(kept.clone())?;
        assert_eq!(values(sum), values(ramp(group, len, |x| ranks * (x + (ranks - 1.0) / 2.0))));
        assert_eq!(values(kept), values(ramp(group, len, |x| x + own)), "the argument has changed");
    }
    let inexact = group.all_reduce(ramp(group, 5000, |x| (x + own).sin() * 10f32.powf(own)))?;
    let all = group.all_gather_object(values(inexact))?;
    assert!(all.iter().all(|sum| *sum == all[0]), "the ranks' sums differ in some bit");

    for dtype in [FloatDType::F16, FloatDType::BF16, FloatDType::F64] {
        let turned = ramp(group, 6, |x| x).cast(dtype).reshape([2, 3]).transpose();
        let sum = group.all_reduce(turned)?;
        assert_eq!((sum.dims(), sum.dtype()), ([3, 2], dtype.into()));
        assert_eq!(values(sum), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0].map(|x| x * ranks));
    }
    let fine = TensorData::new(vec![1.0 + 1e-12f64], [1]);
    let sum = group
        .all_reduce(Tensor::<1>::from_data(fine, (group.device(), burn::tensor::DType::F64)))?;
    assert!(sum.into_data().iter::<f64>().all(|sum| sum > f64::from(ranks)));
    let spoilt = ramp(group, 3, |x| if own == 1.0 && x == 1.0 { f32::NAN } else { x });
    assert_eq!(
        values(group.all_reduce(spoilt)?).iter().map(|x| x.is_nan()).collect::<Vec<_>>(),
        [false, true, false]
    );
    Ok(())
}

fn copies(group: &Group) -> Result<()> {
    let own = group.rank();
    let ranks = group.world_size();
    for root in 0..ranks {
        let copy = group.broadcast(ramp(group, 300_000, |x| x + own as f32), root)?;
        assert_eq!(values(copy), values(ramp(group, 300_000, |x| x + root as f32)));
    }
    assert_fails(group.broadcast(ramp(group, 1, |x| x), ranks), &["no rank"]);
    assert_fails(
        group.all_reduce(ramp(group, 1 + own, |x| x)),
        &["rank 0 has all_reduce of [1]", "rank 1 has all_reduce of [2]"],
    );

    let rows =
        |rank: usize| ramp(group, 2 * (rank + 1), |x| x - rank as f32).reshape([rank + 1, 2]);
    let all = group.all_gather(rows(own))?;
    assert_eq!(all.len(), ranks);
    for (rank, part) in all.into_iter().enumerate() {
        assert_eq!((part.dims(), values(part)), ([rank + 1, 2], values(rows(rank))));
    }
    Ok(())
}

fn modules(group: &Group) -> Result<()> {
    let own = group.rank();
    let ranks = group.world_size();
    let device = group.device().clone().autodiff();
    let param = |len| Param::from_tensor(Tensor::<1>::full([len], own as f32, &device));
    let mut params = [param(2), param(3), param(1)];
    group.broadcast_module(&mut params, 1)?;
    assert_eq!(values(params[1].val()), [1.0; 3]);

    // All ranks use the first, rank 1 alone the second, and none the third.
    let mut loss = params[0].val().sum() * own as f32;
    if own == 1 {
        loss = loss + params[1].val().sum() * ranks as f32;
    }
    let mean =
        group.average_gradients(&params, GradientsParams::from_grads(loss.backward(), &params))?;
    let [of_all, of_one, of_none] =
        params.each_ref().map(|param| mean.get::<1>(param.id).map(values));
    assert_close("used by all", &of_all.unwrap(), &[(ranks - 1) as f32 / 2.0; 2], 1e-6);
    assert_close("used by one", &of_one.unwrap(), &[1.0; 3], 1e-6);
    assert_eq!(of_none, None);
    assert_fails(group.broadcast_module(&mut [param(1 + own)], 0), &["ranks differ", "[1]", "[2]"]);
    Ok(())
}

fn messages(group: &Group) -> Result<()> {
    let own = group.rank();
    let ranks = group.world_size();
    for scale in [0, 1, 190, 1 << 20] {
        let text = |rank: usize| rank.to_string().repeat(rank * scale);
        assert!(group.all_gather_object(text(own))?.into_iter().eq((0..ranks).map(text)));
    }
    let name = format!("arrived-{ranks}-{}", group.on_rank_zero(|| Ok(std::process::id()))?);
    std::thread::sleep(std::time::Duration::from_millis(30 * own as u64));
    std::fs::write(format!("{name}-{own}"), "")?;
    group.barrier()?;
    assert!((0..ranks).all(|rank| std::path::Path::new(&format!("{name}-{rank}")).exists()));

    assert_eq!(group.on_rank_zero(|| Ok(Some(own)))?, Some(0));
    assert_eq!(group.on_rank_zero(|| Ok(None::<u8>))?, None);
    let refused = group.on_rank_zero::<()>(|| Err(Error::invalid("no such file")));
    assert_eq!(
        refused.map_err(|error| (error.to_string(), error.exit_status())),
        Err(("no such file".into(), 2))
    );
    Ok(())
}
