//! The libraries' tests. They are one binary, since each binary links Burn.

mod callbacks;
mod compile;
mod damage;
mod data;
mod drop_in;
mod examples;
mod faults;
mod fine_tuning;
mod golden;
mod gpu_failures;
mod hooks;
mod installation;
mod invariants;
mod kernels;
mod layering;
mod layers;
mod logs;
mod model;
mod optimizers;
mod precision;
mod ranks;
mod resumable;
mod resume;
mod run_ahead;
mod sea_ice;
mod sharding;
mod supervision;
mod support;
mod toy;
mod trainer;
mod workers;
mod workspace;
mod zoo;

fn main() -> std::process::ExitCode {
    let mut suite = nilas_tests::Suite::default();
    for register in [
        callbacks::register,
        compile::register,
        damage::register,
        data::register,
        drop_in::register,
        examples::register,
        faults::register,
        fine_tuning::register,
        golden::register,
        gpu_failures::register,
        hooks::register,
        invariants::register,
        kernels::register,
        installation::register,
        layering::register,
        layers::register,
        logs::register,
        model::register,
        optimizers::register,
        precision::register,
        ranks::register,
        resumable::register,
        resume::register,
        run_ahead::register,
        sea_ice::register,
        sharding::register,
        supervision::register,
        trainer::register,
        workers::register,
        workspace::register,
        zoo::register,
    ] {
        register(&mut suite);
    }
    suite.main()
}
