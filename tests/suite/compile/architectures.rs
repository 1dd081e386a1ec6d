//! NVRTC compiles our kernels for each generation of GPU, which takes no GPU.

use std::collections::BTreeSet;
use std::process::Command;

use nilas_compile::Options;
use nilas_compile::graph::{Binary, Builder, Op};
use nilas_kernels::sources::{Source, Tiling, Unit, elementwise_update};
use nilas_tests::{Need, Result, Suite, run};
use serde_json::json;

use super::attention::with_learned_bias;
use super::emulator::Compiled;
use super::models::{Model, for_each_model};
use super::properties::draw;
use super::traces::{load, with_floats};
use super::{operations, recurrence};
use crate::support::FLOATS;
use burn::tensor::{DType, FloatDType};

/// Each compute capability, with the KiB of shared memory that a block may have.
const GPUS: [((u32, u32), usize); 7] = [
    ((7, 5), 64),
    ((8, 0), 163),
    ((8, 6), 99),
    ((8, 9), 99),
    ((9, 0), 227),
    ((10, 0), 227),
    ((12, 0), 99),
];

pub fn register(suite: &mut Suite) {
    suite.test_with(&[Need::Python], handwritten_kernels_compile_for_every_gpu);
    suite.test_with(&[Need::Python], generated_kernels_compile_for_every_gpu);
    suite.test_with(&[Need::Python], kernels_of_each_operation_compile);
}

fn assert_compile(units: Vec<Unit>) -> Result<()> {
    let listed: Vec<_> = units.iter().map(|unit| json!([unit.text, unit.options])).collect();
    std::fs::write("units.json", serde_json::to_vec(&listed)?)?;
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/compile_kernels.py");
    let outcome = run(Command::new(Need::Python.path()).args([script, "units.json"]))?.succeeded();
    assert_eq!(outcome.stdout.trim(), format!("{} compiled", units.len()));
    Ok(())
}

/// Returns the kernel of an optimizer that has one state and one scalar.
fn update_kernel() -> String {
    let mut builder = Builder::default();
    let [weight, state, rate] = [Op::Input(1), Op::Input(3), Op::Scalar(0)]
        .map(|op| builder.add(op, &[], &[8], DType::F32));
    let new =
        [weight, state].map(|old| (builder.binary(Binary::Div, old, rate, DType::F32), DType::F32));
    let source = builder.finish(new.into()).elementwise_source().expect("it is elementwise");
    elementwise_update(&source, 1, 1)
}

fn handwritten_kernels_compile_for_every_gpu() -> Result<()> {
    let mut units = Vec::new();
    for (capability, _) in GPUS {
        let mut sources = vec![Source::MultiTensor];
        for dtype in
            FLOATS.into_iter().filter(|&dtype| dtype != FloatDType::BF16 || capability >= (8, 0))
        {
            sources.extend([Source::Addends { dtype }, Source::Spot { dtype }]);
            sources.extend([1, 8].map(|width| Source::Padding { dtype, width }));
            if capability == (9, 0) && dtype != FloatDType::F32 {
                let tiling = |pixels| Tiling { channels: 96, pixels };
                sources.push(Source::FpropDgrad { dtype, tiling: tiling([32, 16]) });
                sources.push(Source::Wgrad { dtype, tiling: tiling([16, 8]) });
            }
        }
        units.extend(sources.into_iter().map(|source| source.unit(capability)));
        units.push(Unit::generated(&update_kernel(), capability));
    }
    assert_compile(units)
}

/// Each kernel goes to one of the GPUs, since none of them depends on the generation.
fn kernels_of_each_operation_compile() -> Result<()> {
    let mut sources = BTreeSet::new();
    let cases = [operations::examples(), operations::layers::examples(), recurrence::examples()];
    for case in cases.concat() {
        let plan = Compiled::new(case, Options::default())?.plan;
        sources.extend(plan.sources.iter().map(ToString::to_string));
    }
    let paired = sources.iter().zip(GPUS.iter().cycle());
    assert_compile(paired.map(|(source, gpu)| Unit::generated(source, gpu.0)).collect())
}

/// Those of the test models in half precision, and of some random graphs.
fn generated_kernels_compile_for_every_gpu() -> Result<()> {
    fn add<M: Model>(sources: &mut BTreeSet<String>, dtype: DType, options: Options) -> Result<()> {
        let plan = Compiled::new(load::<M>()?.with_half_type(dtype), options)?.plan;
        sources.extend(plan.sources.iter().map(ToString::to_string));
        Ok(())
    }
    let mut units = Vec::new();
    for (place, (capability, kibibytes)) in GPUS.into_iter().enumerate() {
        let is_ampere = capability >= (8, 0);
        let options = Options {
            attention_shared_bytes: is_ampere.then_some(kibibytes << 10),
            dynamic_sizes: place % 3 == 2,
            deterministic: place % 3 == 1,
            fuses_addends: capability == (9, 0),
            ..Options::default()
        };
        let mut sources = BTreeSet::new();
        let dtype = if place % 2 == 0 { DType::F16 } else { DType::BF16 };
        for_each_model!(add(&mut sources, dtype, options))?;
        for seed in 10 * place as u64..10 * (place as u64 + 1) {
            let case = with_floats(draw(seed).0, DType::BF16, dtype);
            sources
                .extend(Compiled::new(case, options)?.plan.sources.iter().map(ToString::to_string));
        }
        if [(8, 0), (9, 0)].contains(&capability) {
            // These are the widest heads that fit each one's shared memory.
            let width = if capability == (9, 0) { 256 } else { 192 };
            for (dtype, width) in [(DType::BF16, width), (DType::F32, width / 2)] {
                let case = with_learned_bias(dtype, width, Some(-4.0));
                let plan = Compiled::new(case, Options { tf32: true, ..options })?.plan;
                sources.extend(plan.sources.iter().map(ToString::to_string));
            }
        }
        if capability >= (8, 9) {
            sources.extend(super::fp8::layer([32; 3])?.1.sources.iter().map(ToString::to_string));
        }
        units.extend(sources.iter().map(|source| Unit::generated(source, capability)));
    }
    assert_compile(units)
}
