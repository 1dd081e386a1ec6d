//! Against the values that `peers/make_fixtures.py` took from PyTorch.

use std::collections::HashMap;

use burn::module::Module;
use burn::tensor::{DType, Device, FloatDType, Tensor, TensorData};
use nilas_core::{
    AdamW, Anneal, Context, FixedBatches, NonFinite, OneCycle, Optimization, Schedule, Seed, Task,
    Tuning, Weights, files,
};
use nilas_models::{IceVae, IceVaeConfig, Losses, Posterior};
use nilas_precision::{LossScaler, autocast};
use nilas_tests::{Need, Place, Result, Suite};
use serde_json::Value;

use crate::support::{FLOATS, assert_close, device, quiet, relative_error, rounding, values};
use crate::toy::watch;

const KL_WEIGHT: f64 = 1e-5;

pub fn register(suite: &mut Suite) {
    suite.also_sanitized(|suite| {
        suite.on_each_device(outputs_and_gradients_match_pytorch);
        suite.on_each_device(the_loss_curve_matches_pytorch);
        suite.test_with(&[Need::Gpu], without_tf32_a_gpu_is_as_exact_as_the_cpu);
    });
    suite.test(the_plain_twins_match_pytorch);
    suite.test(one_cycle_matches_pytorch);
    suite.test(the_loss_scaler_matches_pytorch);
}

fn tensors(bytes: &[u8]) -> Result<HashMap<String, TensorData>> {
    std::fs::write("fixture", bytes)?;
    Ok(files::read_tensors("fixture".as_ref())?.tensors)
}

struct Case(HashMap<String, TensorData>);

impl Case {
    fn read() -> Result<Self> {
        tensors(include_bytes!("../../golden/icevae_tiny_case.safetensors")).map(Self)
    }

    fn values(&self, name: &str) -> Vec<f32> {
        self.0[name].iter().collect()
    }

    fn tensor(&self, name: &str, device: &Device) -> Tensor<5> {
        Tensor::from_data(self.0[name].clone(), (device, DType::F32))
    }

    fn inputs(&self, device: &Device) -> [Tensor<5>; 2] {
        ["clip", "noise"].map(|name| self.tensor(name, device))
    }
}

#[derive(Module, Debug)]
pub struct Golden {
    pub model: IceVae,
}

impl Golden {
    pub fn new(device: &Device) -> Result<Self> {
        let mut config = IceVaeConfig::default();
        config.in_channels = 2;
        config.out_channels = 2;
        config.dim = 4;
        config.z_dim = 2;
        config.dim_mult = vec![1, 2, 2, 4];
        config.num_res_blocks = 1;
        let mut model = config.init(Seed(0), device)?;
        Weights::load(
            &mut model,
            tensors(include_bytes!("../../golden/icevae_tiny_weights.safetensors"))?,
        )?;
        Ok(Self { model })
    }

    fn forward(
        &self,
        [clip, noise]: [Tensor<5>; 2],
    ) -> nilas_core::Result<(Tensor<5>, Posterior, Losses)> {
        let posterior = self.model.encode(clip.clone())?;
        let recon = self.model.decode(posterior.sample(noise)?)?;
        let losses = Losses::new(clip, recon.clone(), &posterior, KL_WEIGHT)?;
        Ok((recon, posterior, losses))
    }
}

impl Task for Golden {
    type Batch = [Tensor<5>; 2];

    fn training_step(
        &mut self,
        batch: Self::Batch,
        _: &mut Context,
    ) -> nilas_core::Result<Tensor<1>> {
        Ok(self.forward(batch)?.2.loss)
    }

    fn configure_optimizers(&self) -> nilas_core::Result<Optimization> {
        Ok(Optimization::new(AdamW::new(1e-3)).schedule(OneCycle::new(1e-3)))
    }
}

fn check_pass(place: Place, dtype: FloatDType) -> Result<()> {
    const LOSS_SCALE: f32 = 1024.0;
    let case = Case::read()?;
    let device = device(place)?;
    let golden = Golden::new(&device)?;
    let (recon, posterior, losses) = autocast(dtype, || golden.forward(case.inputs(&device)))?;
    let exact = dtype == FloatDType::F32 && (place == Place::Cpu || !Tuning::current().tf32);
    // Small gradients are sums of terms that cancel, so their errors are many roundings. The limits
    // are the most that PyTorch's own autocast was seen to be off by. TF32 has f16's digits.
    // No gradient may be off by more than 80 roundings, whatever PyTorch's was.
    let peer: Value = serde_json::from_str(include_str!("../../golden/rounding.json"))?;
    let peer = &peer[if dtype == FloatDType::BF16 { "BF16" } else { "F16" }];
    let [most_median, most_worst] = ["median", "worst"]
        .map(|figure| if exact { 1e-4 } else { peer[figure][1].as_f64().unwrap() });
    let most_worst = most_worst.min(80.0 * rounding(place, dtype));
    let of_outputs = if exact { 1e-5 } else { 10.0 * rounding(place, dtype) };

    let outputs = [
        ("recon", values(recon.clone())),
        ("mu", values(posterior.mu.clone())),
        ("log_var", values(posterior.log_var.clone())),
        ("loss", values(losses.loss.clone())),
        ("l1_loss", values(losses.l1_loss)),
        ("kl_loss", values(losses.kl_loss)),
    ];
    for (name, found) in outputs {
        assert_close(&format!("{name} in {dtype:?}"), &found, &case.values(name), of_outputs);
    }
    // Rounding flips the sign of some of the L1 loss's terms, and each flip moves every gradient.
    // This target leaves the terms as PyTorch had them.
    let target = nilas_precision::widen(recon.clone()).detach() - case.tensor("recon", &device)
        + case.tensor("clip", &device);
    let loss =
        if exact { losses.loss } else { Losses::new(target, recon, &posterior, KL_WEIGHT)?.loss };
    let mut gradients = nilas_kernels::backward(&(loss * LOSS_SCALE))?;
    let weights = Weights::of(&golden.model);
    assert_eq!(
        weights.iter().len(),
        case.0.keys().filter(|name| name.starts_with("grad.")).count()
    );
    let mut all = Vec::new();
    let mut expected = Vec::new();
    let mut errors = Vec::new();
    for (path, weight) in weights.iter() {
        let found = values(weight.take_gradient(&mut gradients).expect("a gradient"));
        let found: Vec<_> = found.iter().map(|value| value / LOSS_SCALE).collect();
        let name = format!("grad.{path}");
        assert_close(&format!("{name} in {dtype:?}"), &found, &case.values(&name), most_worst);
        errors.push(relative_error(&found, &case.values(&name)));
        all.extend(found);
        expected.extend(case.values(&name));
    }
    errors.sort_by(f64::total_cmp);
    let median = errors[errors.len() / 2];
    let worst = errors[errors.len() - 1];
    let whole = relative_error(&all, &expected);
    println!("{dtype:?} gradients: median {median:.1e}, worst {worst:.1e}, whole {whole:.1e}");
    assert!(
        median <= most_median,
        "the median error in {dtype:?} is above PyTorch's {most_median}"
    );
    assert_close(&format!("the whole gradient in {dtype:?}"), &all, &expected, most_worst / 4.0);
    Ok(())
}

fn outputs_and_gradients_match_pytorch(place: Place) -> Result<()> {
    FLOATS.into_iter().try_for_each(|dtype| check_pass(place, dtype))
}

fn without_tf32_a_gpu_is_as_exact_as_the_cpu() -> Result<()> {
    let mut tuning = Tuning::default();
    tuning.tf32 = false;
    tuning.install();
    check_pass(Place::Gpu, FloatDType::F32)
}

fn the_plain_twins_match_pytorch() -> Result<()> {
    nilas_kernels::plain(|| check_pass(Place::Cpu, FloatDType::F32))
}

fn the_loss_curve_matches_pytorch(place: Place) -> Result<()> {
    let case = Case::read()?;
    let (watcher, curve) =
        watch("on_before_backward", |context, _| values(context.loss().unwrap().clone())[0]);
    let mut trainer = quiet(place, 1).tf32(false).max_steps(20).callback(watcher).build()?;
    let mut batches = FixedBatches::new([(case.inputs(trainer.device()), 2)]);
    trainer.fit(&mut Golden::new(trainer.device())?, &mut batches, ())?;
    let curve = curve.borrow();
    let expected = case.values("loss_curve");
    assert_close("the curve's start", &curve[..5], &expected[..5], 1e-5);
    // Training magnifies rounding, so a new order of sums can fail the first limit. As the weights'
    // last bits vary, PyTorch's own `f32` curve is off by up to 5.4e-4 (`peers/measure_curve.py`).
    let tolerance = if place == Place::Cpu && is_x86_with_fma() { 1e-4 } else { 8e-4 };
    assert_close("the curve", &curve, &expected, tolerance);
    Ok(())
}

fn is_x86_with_fma() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

fn traces() -> Result<Value> {
    Ok(serde_json::from_str(include_str!("../../golden/optim.json"))?)
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().into_iter().flatten().filter_map(Value::as_f64).collect()
}

fn one_cycle_matches_pytorch() -> Result<()> {
    let traces = traces()?;
    for trace in [0, 1, 2].map(|index| &traces["one_cycle"][index]) {
        let options = &trace["options"];
        let mut schedule = OneCycle::new(options["max_lr"].as_f64().unwrap())
            .pct_start(options["pct_start"].as_f64().unwrap_or(0.3))
            .div_factor(options["div_factor"].as_f64().unwrap_or(25.0))
            .three_phase(options["three_phase"] == true)
            .anneal_strategy(if options["anneal_strategy"] == "linear" {
                Anneal::Linear
            } else {
                Anneal::Cos
            });
        schedule.prepare(options["total_steps"].as_u64())?;
        let expected: Vec<_> =
            numbers(&trace["lr"]).into_iter().zip(numbers(&trace["beta1"])).collect();
        assert_eq!(options["total_steps"], expected.len());
        for (step, (lr, beta1)) in expected.into_iter().enumerate() {
            let rates = schedule.rates(step as u64, 0.0);
            assert!((rates.lr / lr - 1.0).abs() < 1e-9, "step {step}: {rates:?} against {lr}");
            assert!(
                (rates.momentum.unwrap() - beta1).abs() < 1e-12,
                "step {step}: {rates:?} against {beta1}"
            );
        }
    }
    Ok(())
}

fn the_loss_scaler_matches_pytorch() -> Result<()> {
    let trace = &traces()?["grad_scaler"];
    let mut scaler = LossScaler::new()
        .growth_interval(trace["options"]["growth_interval"].as_u64().unwrap() as u32);
    let mut scales = Vec::new();
    for overflow in trace["overflow"].as_array().unwrap() {
        scaler.record((overflow == true).then_some(&NonFinite::Gradient("weight".into())))?;
        scales.push(f64::from(scaler.scale()));
    }
    assert_eq!(scales, numbers(&trace["scale_after_step"]));
    Ok(())
}
