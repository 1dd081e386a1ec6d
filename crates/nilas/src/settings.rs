//! The settings of `fit`, `validate`, `test` and `predict`. The trainer's are in a table beside them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub batch_size: usize,
    /// It doesn't change a run's result, so a run resumes with another number.
    #[serde(skip_serializing)]
    pub num_workers: usize,
    pub shuffle: bool,
    pub drop_last: bool,
    /// The column for each input whose name the data doesn't have.
    pub columns: BTreeMap<String, Columns>,
    /// The names of the classes, by number. `fit` finds them if the data has names in place of numbers.
    pub classes: Vec<String>,
    /// Without one, the model must return its loss.
    pub loss: Option<Loss>,
    /// The column that the loss and the metrics compare with.
    pub target: Option<String>,
    /// The output that they compare.
    pub prediction: Option<String>,
    pub class_axis: i64,
    pub label_smoothing: f64,
    pub metrics: Vec<Metric>,
    pub optimizer: OptimizerName,
    pub lr: f64,
    pub weight_decay: Option<f64>,
    pub momentum: Option<f64>,
    pub betas: Option<[f64; 2]>,
    pub eps: Option<f64>,
    pub decay_biases_and_norms: bool,
    pub schedule: ScheduleName,
    pub warmup_steps: u64,
    /// The validation metric that chooses the best checkpoint.
    pub monitor: String,
    pub mode: Option<Direction>,
    pub patience: Option<u32>,
    pub save_top_k: usize,
    pub freeze: Vec<String>,
    pub unfreeze: Vec<String>,
    pub recompute: Vec<String>,
    pub lora: Lora,
    pub pictures: Pictures,
    pub text: Text,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    CrossEntropy,
    BinaryCrossEntropyWithLogits,
    Mse,
    L1,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    Accuracy,
    Top5Accuracy,
    F1,
    Precision,
    Recall,
    Auroc,
    Rmse,
    Mae,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerName {
    AdamW,
    Adam,
    Sgd,
    Lion,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScheduleName {
    Constant,
    Cosine,
    OneCycle,
    Plateau,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Min,
    Max,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Columns {
    /// Each has a number, and together they are a row of features.
    Row(Vec<String>),
    One(String),
}

/// It is off until it has a target.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Lora {
    pub target_modules: Vec<String>,
    pub modules_to_save: Vec<String>,
    pub rank: usize,
    pub alpha: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Pictures {
    /// The share of the shorter side that a centre crop keeps. Without it, the whole picture is resized.
    pub crop_pct: Option<f64>,
    pub random_crop: bool,
    pub flip: bool,
    pub bicubic: bool,
    /// The number of RandAugment's operations, which have `magnitude`.
    pub rand_augment: u32,
    pub magnitude: u32,
    pub mixup_alpha: f64,
    pub cutmix_alpha: f64,
    pub mean: [f64; 3],
    pub std: [f64; 3],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Text {
    /// A `tokenizer.json`, or a folder with one.
    pub tokenizer: Option<PathBuf>,
    /// One column, or two for a pair of sentences.
    pub columns: Vec<String>,
    pub max_length: usize,
    pub pad_token_id: Option<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            batch_size: 32,
            num_workers: 4,
            shuffle: true,
            drop_last: false,
            columns: BTreeMap::new(),
            classes: Vec::new(),
            loss: None,
            target: None,
            prediction: None,
            class_axis: 1,
            label_smoothing: 0.0,
            metrics: Vec::new(),
            optimizer: OptimizerName::AdamW,
            lr: 1e-3,
            weight_decay: None,
            momentum: None,
            betas: None,
            eps: None,
            decay_biases_and_norms: true,
            schedule: ScheduleName::Constant,
            warmup_steps: 0,
            monitor: "val_loss".into(),
            mode: None,
            patience: None,
            save_top_k: 1,
            freeze: Vec::new(),
            unfreeze: Vec::new(),
            recompute: Vec::new(),
            lora: Lora::default(),
            pictures: Pictures::default(),
            text: Text::default(),
        }
    }
}

impl Default for Lora {
    fn default() -> Self {
        Self { target_modules: Vec::new(), modules_to_save: Vec::new(), rank: 8, alpha: 8.0 }
    }
}

impl Default for Pictures {
    fn default() -> Self {
        let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
        Self {
            crop_pct: None,
            random_crop: false,
            flip: false,
            bicubic: false,
            rand_augment: 0,
            magnitude: 9,
            mixup_alpha: 0.0,
            cutmix_alpha: 0.0,
            mean,
            std,
        }
    }
}

impl Default for Text {
    fn default() -> Self {
        Self { tokenizer: None, columns: vec!["text".into()], max_length: 512, pad_token_id: None }
    }
}

impl Metric {
    pub fn name(self) -> &'static str {
        match self {
            Self::Accuracy => "accuracy",
            Self::Top5Accuracy => "top5_accuracy",
            Self::F1 => "f1",
            Self::Precision => "precision",
            Self::Recall => "recall",
            Self::Auroc => "auroc",
            Self::Rmse => "rmse",
            Self::Mae => "mae",
        }
    }

    /// Whether it scores classes. Those metrics rise as a model improves, and the others fall.
    pub fn is_for_classes(self) -> bool {
        !matches!(self, Self::Rmse | Self::Mae)
    }
}
