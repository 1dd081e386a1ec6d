//! The libraries' tests. They are one binary, since each binary links Burn.

mod data;
mod golden;
mod invariants;
mod kernels;
mod logs;
mod model;
mod precision;
mod sea_ice;
mod support;
mod toy;
mod workers;
mod workspace;

fn main() -> std::process::ExitCode {
    let mut suite = nilas_tests::Suite::default();
    for register in [
        data::register,
        golden::register,
        invariants::register,
        kernels::register,
        logs::register,
        model::register,
        precision::register,
        sea_ice::register,
        workers::register,
        workspace::register,
    ] {
        register(&mut suite);
    }
    suite.main()
}
