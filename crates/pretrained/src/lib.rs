//! Loads PyTorch's and Hugging Face's weights into Burn models, and exports them again.
//!
//! ```no_run
//! use burn::nn::LinearConfig;
//! use burn::tensor::Device;
//! use nilas_pretrained::{Names, Pretrained, export};
//!
//! let mut head = LinearConfig::new(512, 1000).init(&Device::flex());
//! let names = Names::new().prefix("fc.");
//! Pretrained::open("timm/resnet18.a1_in1k")?.load(&mut head, &names)?;
//! export(&head, &names, "head.safetensors")?;
//! # Ok::<(), nilas_pretrained::Error>(())
//! ```

mod export;
mod files;
mod hub;
mod load;
mod names;
mod origin;
mod slots;

pub use export::export;
pub use load::{Mismatch, Pretrained};
pub use names::Names;
pub use nilas_core::{Error, Result};
