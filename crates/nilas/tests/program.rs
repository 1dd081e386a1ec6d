//! Tests of the `nilas` program. PyTorch makes their models and their expected results, so their bodies
//! are in Python, in `tests/python/exported`.

use std::process::{Command, ExitCode};

use nilas_tests::{Need, Result, Suite, binary, run};

macro_rules! files {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../../tests/python/exported/", $name)))),*]
    };
}

/// They are built in, since a GPU machine gets only the test program.
const FILES: [(&str, &str); 9] = files!(
    "architectures.py" "cases.py" "check.py" "operations.py" "operations.txt" "program.py"
    "test_archives.py" "test_data.py" "test_training.py"
);

/// Runs one of those files. It finds the program in `NILAS`, and the device in `ACCELERATOR`.
fn script(accelerator: &str, arguments: &[&str]) -> Result<()> {
    std::fs::create_dir("nilas")?;
    std::fs::write("nilas/__init__.py", include_str!("../python/nilas/__init__.py"))?;
    std::fs::write("nilas/_checks.py", include_str!("../python/nilas/_checks.py"))?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(name, text))?;
    let mut python = Command::new(Need::Python.path());
    python.env("NILAS", binary(env!("CARGO_BIN_EXE_nilas")).get_program());
    print!("{}", run(python.env("ACCELERATOR", accelerator).args(arguments))?.succeeded().stdout);
    Ok(())
}

/// Registers Python functions as tests of the same names.
macro_rules! tests {
    ($suite:ident, $needs:expr, $accelerator:literal, $module:literal: $($name:ident)*) => {$(
        fn $name() -> Result<()> {
            script($accelerator, &["-c", concat!("import ", $module, " as own; own.", stringify!($name), "()")])
        }
        $suite.test_with($needs, $name);
    )*};
}

macro_rules! on_a_device {
    ($suite:ident, $needs:expr, $accelerator:literal) => {
        tests!($suite, $needs, $accelerator, "check":
            each_operation_matches_pytorch
            some_architectures_match_pytorch
        );
        tests!($suite, $needs, $accelerator, "test_training":
            a_fit_matches_pytorch_and_its_weights_load
            dropout_is_random_in_training_and_off_in_validation
            a_killed_fit_resumes
            every_precision_learns
            only_what_is_chosen_is_trained
        );
    };
}

fn gpu(suite: &mut Suite) {
    on_a_device!(suite, &[Need::Python, Need::Gpu], "gpu");
}

fn cpu(suite: &mut Suite) {
    on_a_device!(suite, &[Need::Python], "cpu");
    tests!(suite, &[Need::Python], "cpu", "test_training":
        what_pytorch_leaves_alone_stays
        ranks_and_shards_give_one_process_result
        a_fit_stops_early_and_exports_its_best_weights
    );
    tests!(suite, &[Need::Python], "cpu", "test_data":
        every_format_gives_the_same_predictions
        text_is_tokenized_and_padded_as_in_transformers
        pictures_are_read_from_folders_and_mixed
        columns_and_splits_are_the_ones_that_are_meant
        bad_data_is_an_error_that_says_where
    );
    tests!(suite, &[Need::Python], "cpu", "test_archives":
        unsupported_operations_are_listed_with_their_lines
        a_plain_export_runs_in_its_own_mode_only
        other_sizes_than_the_graph_allows_are_refused
        a_model_that_would_train_otherwise_is_not_exported
        a_damaged_archive_is_an_error
    );
}

fn main() -> ExitCode {
    let mut suite = Suite::default();
    cpu(&mut suite);
    gpu(&mut suite);
    suite.main()
}
