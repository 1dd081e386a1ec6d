//! Which parameters get adapters, and which train.

use burn::module::Lora;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use nilas_core::files::write_tensors;
use nilas_core::{FixedBatches, LoraConfig, Weights, load_lazily};
use nilas_tests::{Place, Result, Suite, assert_fails};
use nilas_trainer::prelude::*;

use crate::support::{all_weights, quiet, values};

#[derive(Module, Debug)]
struct Model {
    words: Embedding,
    /// Its table is that of `words`.
    unembed: Embedding,
    up: Linear,
    upper: Linear,
    conv: Conv2d,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        let words = EmbeddingConfig::new(41, 32).init(device);
        Self {
            unembed: words.clone(),
            words,
            up: LinearConfig::new(32, 40).with_layout(LinearLayout::Col).init(device),
            upper: LinearConfig::new(40, 32).init(device),
            conv: Conv2dConfig::new([1, 1], [1, 1]).init(device),
            head: LinearConfig::new(41, 3).init(device),
        }
    }
}

impl Task for Model {
    type Batch = ();

    fn training_step(&mut self, (): (), context: &mut Context) -> Result<Tensor<1>, Error> {
        let words = Tensor::arange(0..4, context.device()).unsqueeze::<2>();
        let hidden = self.upper.forward(self.up.forward(self.words.forward(words)).tanh());
        let logits = hidden.flatten::<2>(0, 1).matmul(self.unembed.weight.val().transpose());
        Ok(self.head.forward(logits).square().mean())
    }

    fn configure_optimizers(&self) -> Result<Optimization, Error> {
        Ok(Optimization::new(AdamW::new(0.01)))
    }
}

fn batches() -> FixedBatches<()> {
    FixedBatches::new(vec![((), 1); 4])
}

fn only_adapters_and_saved_modules_train() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(1).build()?;
    let mut model = Model::new(trainer.device());
    LoraConfig::new(2, 4.0).target_modules(["up"]).modules_to_save(["head"]).apply(&mut model)?;
    assert!(!model.up.weight.is_initialized());
    let before = Weights::of(&model);
    assert_eq!(values(model.up.weight.val()), values(model.up.weight.base()));
    trainer.fit(&mut model, &mut batches(), ())?;
    let after = Weights::of(&model);
    let pairs = before.iter().zip(after.iter());
    let moved =
        pairs.filter(|((_, old), (_, new))| values((*old).clone()) != values((*new).clone()));
    assert_eq!(
        moved.map(|((path, _), _)| path).collect::<Vec<_>>(),
        ["up.weight.lora.a", "up.weight.lora.b", "head.weight", "head.bias"]
    );
    assert_eq!(model.up.weight.adapter().map(|adapter| adapter.a.dims()), Some([32, 2]));
    Ok(())
}

fn a_name_that_adapts_nothing_is_refused() -> Result<()> {
    let mut model = Model::new(&Device::flex().autodiff());
    let lora = |targets: &[&str]| LoraConfig::new(2, 4.0).target_modules(targets.to_vec());
    for (config, words) in [
        (lora(&["up", "uper"]), &["\"uper\" matches no layer", "upper"][..]),
        (lora(&["per"]), &["\"per\" matches no layer"]),
        (lora(&["conv"]), &["conv.weight", "4 axes"]),
        (lora(&[]), &["needs target_modules"]),
        (lora(&["up"]).modules_to_save(["haed"]), &["\"haed\""]),
        (lora(&["head"]).modules_to_save(["head"]), &["trains in full"]),
        (LoraConfig::new(0, 4.0).target_modules(["up"]), &["rank"]),
    ] {
        assert_fails(config.apply(&mut model), words);
        assert!(Weights::of(&model).iter().all(|(_, weight)| weight.is_require_grad()));
    }
    let mut prepared = model.clone();
    nilas_precision::prepare(&mut prepared, PrecisionMode::Bf16Mixed)?;
    assert_fails(lora(&["up"]).apply(&mut prepared), &["up.weight", "before prepare"]);
    lora(&["up"]).apply(&mut model)?;
    assert_fails(lora(&["upper"]).apply(&mut model), &["already has the adapter"]);
    Ok(())
}

fn train_a_tied_table(ranks: usize, precision: PrecisionMode) -> Result<()> {
    let builder = quiet(Place::Cpu, ranks).shard_parameters(true).precision(precision);
    let mut trainer = builder.max_epochs(1).build()?;
    let mut model = Model::new(trainer.device());
    LoraConfig::new(2, 4.0).target_modules(["unembed"]).apply(&mut model)?;
    trainer.fit(&mut model, &mut batches(), ())?;
    Ok(trainer.with_whole_model(&model, |model| {
        let merged = model.clone().materialize();
        assert_eq!(values(merged.words.weight.val()), values(merged.unembed.weight.val()));
        assert_ne!(values(merged.words.weight.val()), values(model.words.weight.base()));
        Ok(())
    })?)
}

fn tied_weights_share_one_adapter() -> Result<()> {
    [PrecisionMode::F32, PrecisionMode::Bf16Mixed, PrecisionMode::Bf16True]
        .into_iter()
        .try_for_each(|precision| train_a_tied_table(1, precision))
}

fn sharded_tied_weights_share_one_adapter() -> Result<()> {
    train_a_tied_table(2, PrecisionMode::F32)
}

fn tied_weights_with_different_adapters_are_refused_before_training() -> Result<()> {
    let mut trainer = quiet(Place::Cpu, 1).max_epochs(1).build()?;
    let mut model = Model::new(trainer.device()).apply_lora(Lora::new(2, 4.0));
    let outcome = trainer.fit(&mut model, &mut batches(), ());
    assert_fails(outcome, &["words.weight and unembed.weight", "LoraConfig"]);
    Ok(())
}

fn weights_that_are_loaded_lazily_train_as_others_do() -> Result<()> {
    let start = Weights::of(&Model::new(&Device::flex()));
    let held = start.iter().map(|(path, weight)| Ok((path.into(), weight.clone().into_data()?)));
    write_tensors("start.safetensors".as_ref(), &held.collect::<Result<Vec<_>>>()?, &[])?;
    let train = |is_lazy: bool, adapts: bool| -> Result<_> {
        let mut trainer = quiet(Place::Cpu, 1).max_epochs(1).build()?;
        let mut model = Model::new(trainer.device());
        match is_lazy {
            true => load_lazily(&mut model, "start.safetensors")?,
            false => Weights::load(&mut model, start.to_data()?.into_iter().collect())?,
        }
        if adapts {
            LoraConfig::new(2, 4.0).target_modules(["up", "words"]).apply(&mut model)?;
        }
        trainer.fit(&mut model, &mut batches(), ())?;
        assert_eq!(values(model.words.weight.val()), values(model.unembed.weight.val()));
        Ok(all_weights(&model))
    };
    assert_eq!(train(true, false)?, train(false, false)?);
    train(true, true)?;
    // The adapters may be attached first.
    let mut model = Model::new(&Device::flex().autodiff());
    LoraConfig::new(2, 4.0).target_modules(["upper"]).apply(&mut model)?;
    let file = [
        ("weight".into(), TensorData::full([32, 40], 0.5f32)),
        ("bias".into(), TensorData::full([32], 0.0f32)),
    ];
    write_tensors("upper.safetensors".as_ref(), &file, &[("format", "pt")])?;
    load_lazily(&mut model.upper, "upper.safetensors")?;
    assert!(model.upper.weight.adapter().is_some());
    assert_eq!(values(model.upper.weight.val()), [0.5; 32 * 40]);
    assert_eq!(Weights::of(&model).trainable().iter().len(), 2);
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test(only_adapters_and_saved_modules_train);
    suite.test(a_name_that_adapts_nothing_is_refused);
    suite.test(weights_that_are_loaded_lazily_train_as_others_do);
    suite.test(tied_weights_share_one_adapter);
    suite.test(sharded_tied_weights_share_one_adapter);
    suite.test(tied_weights_with_different_adapters_are_refused_before_training);
}
