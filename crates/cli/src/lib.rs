//! A command line for any training program, as LightningCLI gives.
//!
//! ```text
//! program fit --config small.toml --set lr=3e-4 --set trainer.max_epochs=10
//! program test --ckpt_path best.ckpt
//! program fit --print_config
//! ```
//!
//! ```no_run
//! #[derive(Default, serde::Serialize, serde::Deserialize)]
//! struct Settings {
//!     lr: f64,
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     nilas_cli::main(|cli: nilas_cli::Cli<Settings>| {
//!         // let mut trainer = cli.trainer(Trainer::builder().max_epochs(3))?;
//!         // cli.run(&mut trainer, &mut task, &mut Loaders::new().train(loader))
//!         Ok(())
//!     })
//! }
//! ```

mod command;
mod loaders;
#[doc(hidden)]
pub mod parts;
mod settings;

#[doc(hidden)]
pub use command::Flags;
pub use command::{Cli, main};
pub use loaders::Loaders;
