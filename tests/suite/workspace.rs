//! What the manifests make of each crate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use nilas_tests::{Result, Suite, run};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test(each_crate_knows_only_those_below_it);
    suite.test(a_cpu_user_builds_no_cuda_code_and_no_sibling_crate);
    suite.test(the_readme_shows_the_quickstart);
    suite.test(cargo_runs_every_unit_test);
}

fn packages() -> Result<Vec<Value>> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    let mut metadata: Value = serde_json::from_str(&run(&mut cargo)?.succeeded().stdout)?;
    Ok(serde_json::from_value(metadata["packages"].take())?)
}

fn each_crate_knows_only_those_below_it() -> Result<()> {
    let allowed = BTreeMap::from([
        ("nilas-compile", ""),
        ("nilas-kernels", "compile"),
        ("nilas-core", "kernels"),
        ("nilas-data", "core"),
        ("nilas-distributed", "core kernels"),
        ("nilas-precision", "core kernels"),
        ("nilas-models", "core data kernels precision"),
        ("nilas-trainer", "core data distributed precision"),
        ("nilas-cli", "trainer"),
        ("nilas-datasets", "core data"),
        ("nilas-mlflow", "core"),
        ("nilas-pretrained", "core"),
        ("nilas-pytorch", "core kernels precision"),
        ("nilas", "cli datasets pytorch tests trainer"),
        ("nilas-s3", "core"),
        ("xtask", ""),
    ]);
    let packages = packages()?;
    for (name, below) in allowed {
        let package = packages.iter().find(|package| package["name"] == name).expect(name);
        for dependency in package["dependencies"].as_array().unwrap() {
            if let Some(other) =
                dependency["name"].as_str().and_then(|name| name.strip_prefix("nilas-"))
            {
                assert!(
                    below.split(' ').any(|known| known == other),
                    "{name} depends on nilas-{other}"
                );
            }
        }
    }
    Ok(())
}

fn a_cpu_user_builds_no_cuda_code_and_no_sibling_crate() -> Result<()> {
    let siblings = ["nilas-precision", "nilas-data", "nilas-distributed"];
    for name in siblings.into_iter().chain(["nilas-trainer", "icevae"]) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["tree", "--offline", "--edges=no-dev", "--prefix=none", "--package", name]);
        let tree = run(cargo.current_dir(env!("CARGO_MANIFEST_DIR")))?.succeeded().stdout;
        let built: Vec<_> =
            tree.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
        assert!(built.contains(&"burn"), "{tree}");
        for other in built {
            assert!(!other.contains("cuda") && !other.contains("llvm"), "{name} builds {other}");
            let heavy = ["reqwest", "hf-hub", "object_store", "parquet", "zune-jpeg"];
            assert!(!heavy.contains(&other), "{name} builds {other}");
            assert!(
                !siblings.contains(&name) || !siblings.contains(&other),
                "{name} builds {other}"
            );
        }
    }
    Ok(())
}

/// So the README's program is also run.
fn the_readme_shows_the_quickstart() -> Result<()> {
    let (_, program) =
        include_str!("../../examples/quickstart/src/main.rs").split_once("\n\n").unwrap();
    // Read, not included, so that editing the README leaves the test programs as they are.
    let readme = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md"))?;
    assert!(readme.contains(program));
    Ok(())
}

fn files_with_unit_tests(folder: &Path, found: &mut Vec<PathBuf>) -> Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files_with_unit_tests(&path, found)?;
        } else if path.extension().is_some_and(|kind| kind == "rs")
            && std::fs::read_to_string(&path)?.lines().any(|line| line.trim() == "#[test]")
        {
            found.push(path);
        }
    }
    Ok(())
}

/// Most targets have `test = false`, to spare a link with Burn, and cargo skips their tests without a word.
fn cargo_runs_every_unit_test() -> Result<()> {
    let mut files_that_run = 0;
    for package in packages()? {
        for target in package["targets"].as_array().unwrap() {
            let root = Path::new(target["src_path"].as_str().unwrap());
            let mut files = Vec::new();
            files_with_unit_tests(root.parent().unwrap(), &mut files)?;
            // Test programs have a harness of their own, which knows no `#[test]`.
            let runs_them = target["test"] == true && target["kind"][0] != "test";
            assert!(runs_them || files.is_empty(), "the tests in {files:?} never run");
            files_that_run += files.len();
        }
    }
    assert!(files_that_run > 0);
    Ok(())
}
