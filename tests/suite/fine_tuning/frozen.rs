use burn::module::{Module, Param};
use burn::tensor::Device;
use nilas_core::files::read_tensors;
use nilas_core::{Checkpoint, FitReport, LogDir};
use nilas_precision::PrecisionMode;
use nilas_tests::{Place, Result, Suite, assert_fails};

use crate::support::{all_weights, quiet};
use crate::toy::{Toy, loader};

fn pretrained(device: &Device, factor: f32) -> Toy {
    let toy = Toy::new(device);
    Toy { hidden: Param::from_tensor((toy.hidden.val() * factor).detach()).freeze(), ..toy }
}

fn fit(
    mode: PrecisionMode,
    folder: &str,
    epochs: u64,
    factor: f32,
) -> nilas_core::Result<(FitReport, Vec<f32>)> {
    let builder = quiet(Place::Cpu, 1)
        .enable_logging(true)
        .log_dir(LogDir::exactly(format!("{mode}-{folder}")));
    let builder = builder.enable_checkpointing(true).save_frozen_weights(false).precision(mode);
    let mut trainer = builder.max_epochs(epochs).build()?;
    let mut task = pretrained(trainer.device(), factor);
    Ok((trainer.fit(&mut task, &mut loader(8, 4), ())?, all_weights(&task)))
}

fn frozen_weights_are_left_out_and_checked() -> Result<()> {
    for mode in [PrecisionMode::F32, PrecisionMode::Bf16True] {
        let (report, weights) = fit(mode, "cut", 1, 1.0)?;
        let path = report.best_model_path.expect("a checkpoint");
        let stored = read_tensors(&path)?.tensors;
        assert!(stored.contains_key("weights.out") && !stored.contains_key("weights.hidden"));

        let mut task = pretrained(&Device::flex(), 1.0);
        Checkpoint::read(&path)?.load_weights(&mut task)?;
        assert_eq!(all_weights(&task), weights);
        let outcome = Checkpoint::read(&path)?.load_weights(&mut pretrained(&Device::flex(), 2.0));
        assert_fails(outcome, &["leaves out frozen weights", "hidden"]);

        assert!(fit(mode, "cut", 2, 2.0).is_err(), "it resumed on other frozen weights");
        let (report, resumed) = fit(mode, "cut", 2, 1.0)?;
        assert!(report.resumed_from.is_some());
        assert_eq!(resumed, fit(mode, "whole", 2, 1.0)?.1);
    }
    Ok(())
}

pub fn register(suite: &mut Suite) {
    suite.test(frozen_weights_are_left_out_and_checked);
}
