//! The replacements for `one_hot`, `topk_with_indices` and `sort` give Burn's results, and break no graph.

use burn::prelude::*;
use nilas_core::{Seed, compile, gpu};
use nilas_precision::nn;
use nilas_tests::{Place, Result, Suite};

use super::case::numbers;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(replacements_give_burns_values_and_gradients);
    suite.on_each_device(a_label_out_of_range_is_not_silently_encoded);
}

fn device(place: Place) -> Result<Device> {
    Ok(if place == Place::Gpu { gpu::open(0)? } else { Device::flex() }.autodiff())
}

fn replacements_give_burns_values_and_gradients(place: Place) -> Result<()> {
    let results = |device: &Device, is_stock: bool| -> Result<Vec<Vec<f64>>> {
        let x = Seed(0).rng().normal_tensor([3, 40], device).require_grad();
        let weights = Seed(1).rng().normal_tensor([3, 40], device);
        let labels = Tensor::<2, Int>::from_data([[4, 0, 2], [1, 3, 0]], device);
        let (floats, integers) = compile::step(device, || {
            let (x, labels) = (|| x.clone(), || labels.clone());
            let (pairs, ranked, encoded) = if is_stock {
                let sorted = [x().sort_with_indices(1), x().sort_descending_with_indices(0)];
                let encoded = labels().one_hot::<3>(5).float();
                ((sorted, x().topk_with_indices(4, 1)), labels().sort_with_indices(1), encoded)
            } else {
                let sorted = [(1, false), (0, true)]
                    .map(|(dim, down)| nn::sort_with_indices(x(), dim, down));
                let ranked = nn::sort_with_indices(labels(), 1, false);
                ((sorted, nn::topk_with_indices(x(), 4, 1)), ranked, nn::one_hot(labels(), 5))
            };
            let ([rising, falling], top) = pairs;
            let loss = ((rising.0.clone() + falling.0.clone() * 2.0) * weights.clone()).sum()
                + top.0.clone().sum();
            let gradient = x().grad(&loss.backward()).expect("it is tracked");
            let floats = [rising.0, falling.0, top.0, gradient, encoded.reshape([6, 5])];
            (floats.map(Tensor::without_autodiff), [rising.1, falling.1, top.1, ranked.0, ranked.1])
        })?;
        let all = floats.map(Tensor::into_data).into_iter().chain(integers.map(Tensor::into_data));
        Ok(all.map(|data| numbers(&data)).collect())
    };
    let device = device(place)?;
    let [found, expected] = [results(&device, false)?, results(&Device::flex().autodiff(), true)?];
    for (found, expected) in found.iter().zip(&expected) {
        assert_eq!(found.len(), expected.len());
        assert!(
            found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
            "{found:?}, not {expected:?}"
        );
    }
    let report = compile::report(&device);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report}");
    Ok(())
}

fn a_label_out_of_range_is_not_silently_encoded(place: Place) -> Result<()> {
    let device = device(place)?;
    for label in [-1, 3] {
        let labels = Tensor::<1, Int>::from_data([1, label], &device);
        let encode = || nn::one_hot::<1, 2>(labels, 3);
        if place == Place::Gpu {
            let found = numbers(&compile::step(&device, encode)?.into_data());
            assert_eq!(format!("{found:?}"), "[0.0, 1.0, 0.0, NaN, NaN, NaN]");
        } else {
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(encode)).is_err());
        }
    }
    Ok(())
}
