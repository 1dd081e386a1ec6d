//! What a plan rounds to half precision, and what it doesn't.

use burn::tensor::DType::{BF16, F32};
use nilas_compile::graph::{Binary, Builder, Op};
use nilas_tests::{Result, Suite};

use super::case::{data_of, numbers};
use super::emulator::emulate_graph;

pub fn register(suite: &mut Suite) {
    suite.test(a_residual_stream_keeps_updates_below_its_last_digit);
}

/// Each of 16 layers adds 1/1024 of the stream. At 256, `bf16` has steps of 2.
fn a_residual_stream_keeps_updates_below_its_last_digit() -> Result<()> {
    const SHAPE: [usize; 2] = [8, 8];
    let mut builder = Builder::default();
    let [mut stream, weight] = [0, 1].map(|input| builder.add(Op::Input(input), &[], &SHAPE, BF16));
    for _ in 0..16 {
        let update = builder.add(Op::Matmul(BF16), &[stream, weight], &SHAPE, BF16);
        stream = builder.binary(Binary::Add, stream, update, BF16);
    }
    let inputs = [256.0, 1.0 / 8192.0].map(|value| data_of(vec![value; 64], &SHAPE, BF16));
    let outputs = emulate_graph(&builder.finish(vec![(stream, F32)]), inputs.into(), &[])?;
    let exact = 256.0 * (1.0f64 + 1.0 / 1024.0).powi(16);
    let found = numbers(&outputs[0]);
    assert!(found.iter().all(|value| (value - exact).abs() < 0.02), "{found:?}, not {exact}");
    Ok(())
}
