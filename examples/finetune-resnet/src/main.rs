//! Fine-tunes timm's ResNet-18 on `<data>/train` and `<data>/val`, which have a folder for each
//! class: `finetune-resnet fit --set data=pets`. The backbone thaws after the first epoch.

mod model;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use nilas_cli::{Cli, Loaders};
use nilas_datasets::{ImageFolder, Transform};
use nilas_pretrained::{Names, Pretrained, export};
use nilas_trainer::core::metrics::{Average, f1};
use nilas_trainer::prelude::*;

#[derive(serde::Serialize, serde::Deserialize)]
struct Settings {
    data: String,
    size: usize,
    batch_size: usize,
    lr: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { data: "data".into(), size: 224, batch_size: 32, lr: 1e-3 }
    }
}

#[derive(Module, Debug)]
struct Classifier {
    backbone: model::ResNet,
    fc: Linear,
    lr: f64,
}

impl Task for Classifier {
    type Batch = (Tensor<4>, Tensor<1, Int>);

    fn training_step(&mut self, (x, y): Self::Batch, context: &mut Context) -> Result<Tensor<1>> {
        let loss = loss::cross_entropy(self.fc.forward(self.backbone.forward(x)), y);
        context.log("loss", &loss).prog_bar(true);
        Ok(loss)
    }

    fn validation_step(&mut self, (x, y): Self::Batch, context: &mut Context) -> Result<()> {
        let logits = self.fc.forward(self.backbone.forward(x));
        context.log("val_f1", f1(&logits, &y, Average::Macro)?).prog_bar(true);
        Ok(())
    }

    fn on_train_epoch_start(&mut self, context: &mut Context) -> Result<()> {
        if context.progress().epoch == 1 {
            self.backbone = self.backbone.clone().unfreeze();
        }
        Ok(())
    }

    fn configure_optimizers(&self) -> Result<Optimization> {
        let is_backbone = |path: &str| path.starts_with("backbone.");
        Ok(Optimization::new(AdamW::new(self.lr)).group(is_backbone, AdamW::new(self.lr / 10.0)))
    }
}

fn main() -> std::process::ExitCode {
    nilas_cli::main(|cli: Cli<Settings>| {
        let Settings { ref data, size, batch_size, lr } = cli.settings;
        let random = Transform::random_resized_crop(size).flip(true).imagenet();
        let train = ImageFolder::open(format!("{data}/train"), random)?;
        let centre = Transform::center_crop(size + size / 7, size).imagenet();
        let val = ImageFolder::with_classes(format!("{data}/val"), train.classes(), centre)?;
        let weights = Pretrained::open("timm/resnet18.a1_in1k")?;

        let best = ModelCheckpoint::new().monitor("val_f1").mode(Mode::Max);
        let mut trainer = cli.trainer(Trainer::builder().max_epochs(3).callback(best))?;
        let backbone = model::ResNet::new(trainer.device()).freeze();
        let fc = LinearConfig::new(model::FEATURES, train.classes().len()).init(trainer.device());
        let mut task = Classifier { backbone, fc, lr };
        let names = Names::new().rename(r"^backbone\.", "").skip(r"^fc\.");
        weights.load(&mut task, &names)?;

        let loader = |folder| DataLoader::new(folder).batch_size(batch_size).num_workers(4);
        let mut data = Loaders::new().train(loader(train).shuffle(true)).validation(loader(val));
        if cli.stage != Stage::Fit {
            return cli.run(&mut trainer, &mut task, &mut data);
        }
        if let Some(best) = cli.fit(&mut trainer, &mut task, &mut data)?.best_model_path {
            trainer.load_checkpoint(&mut task, best)?;
        }
        trainer.with_whole_model(&task, |task| export(task, &names, "resnet18.safetensors"))
    })
}
