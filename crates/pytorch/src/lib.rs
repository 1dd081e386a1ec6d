//! Opens a model that `torch.export` has saved as a Burn module. Nothing here needs Python or LibTorch.
//!
//! ```no_run
//! use burn::tensor::{Device, Tensor};
//! use nilas_pytorch::Program;
//!
//! let device = Device::flex().autodiff();
//! let model = Program::open("resnet.pt2", &device)?;
//! let pictures = Tensor::<4>::zeros([8, 3, 224, 224], &device);
//! let logits: Tensor<2> = model.forward([pictures.into()])?.remove(0).1.into_tensor()?;
//! model.export("resnet.safetensors")?;
//! # Ok::<(), nilas_core::Error>(())
//! ```
//!
//! `archive` reads the file, and `graph` turns its nodes into a list of operations that never mutate
//! a tensor. `operations` translates each of those to Burn's, on the tensors of `value`.

mod archive;
mod description;
mod expression;
mod graph;
mod inputs;
mod operations;
mod program;
mod state;
mod value;

pub use description::Description;
pub use inputs::Input;
pub use program::Program;
pub use value::{Kind, Value};
