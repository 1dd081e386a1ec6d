use tracing::level_filters::LevelFilter;

/// Prints Nilas's notes to standard error, beside the warnings that go there anyway, for programs with
/// no `tracing` subscriber of their own.
///
/// `NILAS_LOG` sets the level: `off`, `warn`, `info` (the default), `debug` or `trace`.
pub fn print_diagnostics() {
    let level = std::env::var("NILAS_LOG")
        .ok()
        .and_then(|level| level.parse().ok())
        .unwrap_or(LevelFilter::INFO);
    let subscriber =
        tracing_subscriber::fmt().with_max_level(level).with_target(false).without_time();
    // It would report a failed write to standard error, with a panic.
    let subscriber = subscriber.log_internal_errors(false);
    // Any crate in the program can turn on colours, whose codes would fill a job's log file.
    let subscriber = subscriber.with_ansi(false);
    // A subscriber that is already there stays.
    let _ =
        tracing::subscriber::set_global_default(subscriber.with_writer(std::io::stderr).finish());
}
