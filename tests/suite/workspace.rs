//! The direction of the crates' dependencies.

use std::collections::BTreeMap;
use std::process::Command;

use nilas_tests::{Result, Suite, run};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test(each_crate_knows_only_those_below_it);
}

fn each_crate_knows_only_those_below_it() -> Result<()> {
    let allowed = BTreeMap::from([
        ("nilas-kernels", ""),
        ("nilas-core", "kernels"),
        ("nilas-data", "core"),
        ("nilas-distributed", "core kernels"),
        ("nilas-precision", "core kernels"),
        ("nilas-models", "core data kernels precision"),
        ("nilas-trainer", "core data distributed precision"),
        ("xtask", ""),
    ]);
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .current_dir(env!("CARGO_MANIFEST_DIR"));
    let metadata: Value = serde_json::from_str(&run(&mut cargo)?.succeeded().stdout)?;
    for (name, below) in allowed {
        let packages = metadata["packages"].as_array().unwrap();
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
