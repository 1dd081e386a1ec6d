//! IceVAE's options, sizes and files.

use burn::module::Module;
use burn::tensor::{Device, Tensor};
use nilas_core::{Seed, Weights, files};
use nilas_kernels::compile;
use nilas_models::{Carry, IceVae, IceVaeConfig};
use nilas_precision::{PrecisionMode, prepare, release};
use nilas_tests::{Need, Place, Result, Suite, assert_fails, python};

use crate::golden::Golden;
use crate::support::{all_weights, assert_close, device, values};

#[path = "../../crates/models/src/icevae/dropout.rs"]
mod dropout;

pub fn register(suite: &mut Suite) {
    suite.on_each_device(chunks_give_the_whole_series_result);
    suite.also_sanitized(|suite| {
        suite.on_each_device(recomputation_keeps_outputs_and_gradients);
        suite.test_with(&[Need::Gpu], cuda_graphs_change_no_bit);
    });
    suite.on_each_device(a_clip_of_any_size_keeps_it_and_its_past);
    suite.test(a_carry_refuses_a_chunk_of_another_series);
    suite.test(converted_weights_compute_in_f32_after_the_fit);
    suite.test(attention_and_dropout_are_where_the_settings_put_them);
    suite.test(dropout_masks_are_fair_and_independent);
    suite.test_with(&[Need::Gpu], a_seed_gives_the_same_dropout_on_a_gpu_in_one_graph);
    suite.test(a_saved_model_loads_and_equal_weights_give_equal_bytes);
    suite.test(damaged_or_foreign_model_folders_are_errors);
    suite.test(impossible_settings_are_errors);
    suite.test_with(&[Need::Python], diffusers_and_nilas_open_each_others_models);
}

pub fn small() -> IceVaeConfig {
    let mut config = IceVaeConfig::default();
    config.dim = 4;
    config.z_dim = 2;
    config.num_res_blocks = 1;
    config
}

fn clip(dims: [usize; 5], device: &Device) -> Tensor<5> {
    Seed(5).rng().normal_tensor(dims, device) * 0.3
}

fn a_clip_of_any_size_keeps_it_and_its_past(place: Place) -> Result<()> {
    let device = device(place)?.without_autodiff();
    let model = small().init(Seed(1), &device)?;
    let whole = clip([1, 1, 11, 13, 9], &device);
    let recon = model.reconstruct(whole.clone())?;
    assert_eq!(recon.dims(), whole.dims());
    for days in [1, 5] {
        let early = model.reconstruct(whole.clone().narrow(2, 0, days))?;
        let tolerance = if place == Place::Cpu { 1e-5 } else { 1e-2 };
        assert_close(
            "the first days",
            &values(early),
            &values(recon.clone().narrow(2, 0, days)),
            tolerance,
        );
    }
    assert_fails(
        model.reconstruct(clip([1, 3, 5, 8, 8], &device)),
        &["[batch, 1,", "[1, 3, 5, 8, 8]"],
    );
    Ok(())
}

fn attention_and_dropout_are_where_the_settings_put_them() -> Result<()> {
    let mut config = small();
    let device = Device::flex();
    config.attn_scales = vec![0.25];
    config.dropout = 0.5;
    let model = config.init(Seed(1), &device)?;
    let weights = Weights::of(&model);
    let attentions: Vec<_> =
        weights.iter().filter_map(|(path, _)| path.strip_suffix(".to_qkv.weight")).collect();
    let expected = [
        "encoder.down_blocks.5",
        "encoder.mid_block.attentions.0",
        "decoder.mid_block.attentions.0",
        "decoder.up_blocks.0.attentions.0",
        "decoder.up_blocks.0.attentions.1",
    ];
    assert_eq!(attentions, expected);

    let clip = clip([1, 1, 5, 16, 8], &device);
    let mean =
        |seed| model.forward(clip.clone(), Seed(seed)).map(|output| values(output.posterior.mu));
    assert_eq!(mean(1)?, mean(1)?);
    assert_ne!(mean(1)?, mean(2)?);
    config.dropout = 0.0;
    let without = config.init(Seed(1), &device)?.forward(clip.clone(), Seed(1))?;
    assert_eq!(values(model.encode(clip)?.mu), values(without.posterior.mu));
    Ok(())
}

fn dropout_masks_are_fair_and_independent() -> Result<()> {
    let ones = Tensor::<5>::ones([2, 4, 5, 64, 64], &Device::flex());
    let [first, second] = [1, 2].map(|seed| {
        values(dropout::Dropout { probability: 0.25, seed: Seed(seed) }.forward(ones.clone()))
    });
    assert!(first.iter().all(|&value| value == 0.0 || value == 4.0 / 3.0));
    for other in [&second[..], &first[1..], &first[64..], &first[64 * 64..]] {
        let both = first.iter().zip(other).filter(|(a, b)| **a + **b == 0.0).count();
        assert!((both as f64 / other.len() as f64 - 0.0625).abs() < 0.003, "{both}");
    }
    Ok(())
}

fn a_seed_gives_the_same_dropout_on_a_gpu_in_one_graph() -> Result<()> {
    let gpu = device(Place::Gpu)?;
    let recon = |device: &Device, seed| -> Result<_> {
        let model = four_levels(device, 0.5)?;
        let clip = clip([1, 2, 5, 16, 24], device);
        Ok(values(compile::step(device, || model.forward(clip, Seed(seed)))??.recon))
    };
    for seed in 1..=3 {
        let expected = recon(&device(Place::Cpu)?, seed)?;
        assert_close("the reconstruction", &recon(&gpu, seed)?, &expected, 1e-2);
    }
    let report = compile::report(&gpu);
    assert!(report.breaks.is_empty() && report.fallbacks.is_empty(), "{report:?}");
    Ok(())
}

fn a_saved_model_loads_and_equal_weights_give_equal_bytes() -> Result<()> {
    let mut config = small();
    config.out_channels = 3;
    config.attn_scales = vec![0.5];
    config.dropout = 0.1;
    let model = config.init(Seed(1), &Device::flex())?;
    model.save("first")?;
    // diffusers' statistics of the latents are handed on.
    let mut stored: serde_json::Value =
        serde_json::from_slice(&std::fs::read("first/config.json")?)?;
    stored["latents_mean"][0] = 0.25.into();
    stored["latents_std"][0] = 2.5.into();
    std::fs::write("first/config.json", format!("{stored:#}\n"))?;
    let loaded = IceVae::load("first", &Device::flex())?;
    assert_eq!((loaded.config(), all_weights(&loaded)), (&config, all_weights(&model)));
    loaded.save("second")?;
    for file in ["config.json", "diffusion_pytorch_model.safetensors"] {
        assert_eq!(
            std::fs::read(format!("first/{file}"))?,
            std::fs::read(format!("second/{file}"))?
        );
    }
    let full = IceVaeConfig::default();
    assert_eq!(full.compression(), [4, 8, 8]);
    Ok(())
}

fn damaged_or_foreign_model_folders_are_errors() -> Result<()> {
    let load = || IceVae::load("model", &Device::flex());
    assert_fails(load(), &["config.json"]);
    small().init(Seed(1), &Device::flex())?.save("model")?;
    let config = std::fs::read_to_string("model/config.json")?;
    for (old, new, words) in [
        ("\"z_dim\": 2", "\"z_dim\": 3", "shape"),
        ("\"base_dim\": 4", "\"base_dim\": 1024", "4096 channels"),
        ("\"_nilas_format_version\": 1", "\"_nilas_format_version\": 2", "version 2"),
        ("\"dropout\"", "\"is_residual\": true, \"dropout\"", "is_residual"),
        ("AutoencoderKLWan", "UNet2DModel", "UNet2DModel"),
    ] {
        std::fs::write("model/config.json", config.replace(old, new))?;
        assert_fails(load(), &[words]);
    }
    std::fs::write("model/config.json", config)?;
    std::fs::File::options()
        .write(true)
        .open("model/diffusion_pytorch_model.safetensors")?
        .set_len(50_000)?;
    assert_fails(load(), &["diffusion_pytorch_model.safetensors", "damaged"]);
    Ok(())
}

fn impossible_settings_are_errors() -> Result<()> {
    for (setting, words) in [
        (r#"{"dim": 0}"#, "dim must be"),
        (r#"{"dim_mult": []}"#, "dim_mult"),
        (r#"{"dim_mult": [1, 2, 4, 18446744073709551615]}"#, "dim_mult"),
        (r#"{"temperal_downsample": [true]}"#, "3 entries"),
        (r#"{"attn_scales": [0.3]}"#, "attn_scales"),
        (r#"{"dropout": 1.0}"#, "dropout"),
    ] {
        assert_fails(
            serde_json::from_str::<IceVaeConfig>(setting)?.init(Seed(0), &Device::flex()),
            &[words],
        );
    }
    Ok(())
}

fn diffusers_and_nilas_open_each_others_models() -> Result<()> {
    let device = Device::flex();
    let ours = Golden::new(&device)?.model;
    let clip = clip([1, 2, 9, 16, 24], &device);
    ours.save("ours")?;
    files::write_tensors("clip".as_ref(), &[("clip".into(), clip.to_data())], &[("format", "pt")])?;
    python(include_str!("../python/test_diffusers_exchange.py"), &[])?;

    let expected = files::read_tensors("expected".as_ref())?.tensors;
    let theirs = IceVae::load("theirs", &device)?;
    assert_ne!(theirs.num_params(), ours.num_params());
    for (name, model) in [("ours", ours), ("theirs", theirs)] {
        let found = values(model.reconstruct(clip.clone())?.clamp(-1.0, 1.0));
        assert_close(name, &found, &expected[name].iter().collect::<Vec<f32>>(), 1e-5);
    }
    Ok(())
}

fn four_levels(device: &Device, dropout: f64) -> Result<IceVae> {
    let mut config = IceVaeConfig::default();
    config.in_channels = 2;
    config.out_channels = 2;
    config.dim = 8;
    config.z_dim = 2;
    config.num_res_blocks = 1;
    config.dropout = dropout;
    Ok(config.init(Seed(1), device)?)
}

/// The outputs and gradients of a loss on as many clips at once as `seeds` has, in `f16`.
fn outputs_and_gradients(model: &IceVae, seeds: &[u64], device: &Device) -> Result<Vec<f32>> {
    let recon = |&seed: &u64| {
        let clip = Seed(seed).rng().normal_tensor([1, 2, 5, 16, 24], device);
        let half = burn::tensor::FloatDType::F16;
        Ok(nilas_precision::autocast(half, || model.forward(clip, Seed(seed)))?.recon)
    };
    let (recon, mut gradients) = compile::step(device, || -> Result<_> {
        let recon = Tensor::cat(seeds.iter().map(recon).collect::<Result<_>>()?, 0);
        let gradients = nilas_kernels::backward(&recon.clone().square().mean())?;
        Ok((recon.detach(), gradients))
    })??;
    let weights = Weights::of(model);
    let of_weights = weights
        .iter()
        .flat_map(|(_, weight)| values(weight.take_gradient(&mut gradients).unwrap()));
    Ok(values(recon).into_iter().chain(of_weights).collect())
}

fn tune(graphs: bool) {
    let mut tuning = nilas_core::Tuning::default();
    tuning.deterministic = true;
    tuning.graphs = graphs;
    tuning.install();
}

fn recomputation_keeps_outputs_and_gradients(place: Place) -> Result<()> {
    tune(false);
    let device = device(place)?;
    let model = four_levels(&device, 0.2)?;
    let kept = outputs_and_gradients(&model, &[1], &device)?;
    let found = outputs_and_gradients(&model.recompute(true), &[1], &device)?;
    // On a GPU the two steps have different plans, which round different intermediate values to `f16`.
    let tolerance = if place == Place::Gpu { 2e-3 } else { 0.0 };
    let outputs = 2 * 5 * 16 * 24;
    assert_close("the outputs", &found[..outputs], &kept[..outputs], tolerance);
    assert_close("the gradients", &found[outputs..], &kept[outputs..], tolerance);
    Ok(())
}

fn cuda_graphs_change_no_bit() -> Result<()> {
    let device = device(Place::Gpu)?;
    let model = four_levels(&device, 0.0)?;
    let rounds = [&[1][..], &[2], &[3], &[4], &[5], &[6], &[7, 8], &[9]];
    let [plain, replayed] = [false, true].map(|graphs| {
        tune(graphs);
        let results = rounds.iter().map(|seeds| outputs_and_gradients(&model, seeds, &device));
        let results = results.collect::<Result<Vec<_>>>().unwrap();
        (results, nilas_core::gpu::memory(&device).unwrap().unwrap().in_use)
    });
    assert!(plain.0 == replayed.0 && plain.0[4] != plain.0[5]);
    assert!(
        replayed.1 > plain.1 + 1_000_000,
        "no graph holds memory: {} and {}",
        plain.1,
        replayed.1
    );
    Ok(())
}

fn chunks_give_the_whole_series_result(place: nilas_tests::Place) -> Result<()> {
    use burn::tensor::FloatDType;
    let device = crate::support::device(place)?.without_autodiff();
    // Of these, the last is wide enough for our own GPU kernels.
    for (halves, dim, dtype) in [
        ([true, true], 4, FloatDType::F32),
        ([false, false], 4, FloatDType::F32),
        ([false, true], 96, FloatDType::F16),
    ] {
        let mut config = IceVaeConfig::default();
        config.dim = dim;
        config.z_dim = 2;
        config.dim_mult = vec![1, 1, 2];
        config.num_res_blocks = 1;
        config.temporal_downsample = halves.into();
        config.attn_scales = vec![0.25];
        let model = config.init(Seed(3), &device)?;
        let each = config.compression()[0];
        let clip: Tensor<5> = Seed(4).rng().normal_tensor([2, 1, 4 * each + 2, 10, 16], &device);
        let tolerance = 10.0 * crate::support::rounding(place, dtype);
        nilas_precision::autocast(dtype, || {
            let [mut encoded, mut decoded] = <[Carry; 2]>::default();
            let whole = model.encode(clip.clone())?.mu;
            let days = clip.clone().split_with_sizes(vec![1, each, 3 * each, 1], 2).into_iter();
            let latent = days
                .map(|days| Ok(model.encode_next(days, &mut encoded)?.mu))
                .collect::<Result<_>>()?;
            crate::support::assert_close(
                "the latent",
                &values(Tensor::cat(latent, 2)),
                &values(whole.clone()),
                tolerance,
            );
            let frames = whole.clone().split_with_sizes(vec![1, 1, 3, 1], 2).into_iter();
            let recon = frames
                .map(|frames| Ok(model.decode_next(frames, &mut decoded)?))
                .collect::<Result<_>>()?;
            crate::support::assert_close(
                "the days",
                &values(Tensor::cat(recon, 2)),
                &values(model.decode(whole)?),
                tolerance,
            );
            assert_eq!(model.encode_next(clip, &mut encoded).is_err(), each > 1);
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}

fn a_carry_refuses_a_chunk_of_another_series() -> Result<()> {
    let device = Device::flex();
    let model = small().init(Seed(1), &device)?;
    let mut carry = Carry::default();
    let latent = model.encode_next(clip([1, 1, 1, 8, 8], &device), &mut carry)?.mu;
    // Padding would give the last of these the first chunk's size.
    for dims in [[2, 1, 4, 8, 8], [1, 1, 4, 16, 8], [1, 1, 4, 7, 8]] {
        let outcome = model.encode_next(clip(dims, &device), &mut carry);
        assert_fails(outcome, &["Carry", &format!("{dims:?}")]);
    }
    assert_fails(model.decode_next(latent, &mut carry), &["Carry", "latent"]);
    model.encode_next(clip([1, 1, 4, 8, 8], &device), &mut carry)?;
    Ok(())
}

fn converted_weights_compute_in_f32_after_the_fit() -> Result<()> {
    let device = Device::flex();
    let clip = clip([1, 1, 5, 10, 12], &device);
    for mode in [PrecisionMode::Bf16True, PrecisionMode::F64] {
        let mut model = small().init(Seed(1), &device)?;
        prepare(&mut model, mode)?;
        let expected = model.forward(clip.clone(), Seed(2))?.recon;
        release(&mut model, mode);
        let found = model.forward(clip.clone(), Seed(2))?.recon;
        assert_eq!(found.dtype(), burn::tensor::DType::F32, "{mode}");
        assert_close(&mode.to_string(), &values(found), &values(expected), 0.0);
    }
    Ok(())
}
