//! Tests of the crates with heavy dependencies. They are apart from the main suite, which GPU
//! machines get.

mod command_line;
mod configuration;
mod datasets;
mod evaluation;
mod hub;
mod mlflow;
mod pretrained;
mod s3;
mod server;
mod training;

fn main() -> std::process::ExitCode {
    let mut suite = nilas_tests::Suite::default();
    let all = [
        command_line::register,
        configuration::register,
        datasets::register,
        evaluation::register,
        hub::register,
        mlflow::register,
        pretrained::register,
        s3::register,
    ];
    all.iter().for_each(|register| register(&mut suite));
    suite.main()
}
