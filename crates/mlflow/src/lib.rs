//! Logs a Nilas run to an MLflow tracking server.
//!
//! All that is logged goes to a queue in the run's folder, and a thread sends it. So a server that
//! is slow or down doesn't hold training up, and gets the backlog later.
//!
//! ```
//! let logger = nilas_mlflow::MlflowLogger::new("http://localhost:5000")?.experiment("pets");
//! // Trainer::builder().extra_logger(logger)
//! # Ok::<(), nilas_core::Error>(())
//! ```

mod client;
mod files;
mod keys;
mod logger;
mod queue;
mod sender;

pub use logger::MlflowLogger;
