//! Cuts a reduction into stages, each along the rows of a matrix or along the middle axis of three.

use burn_std::DType;

use super::memory_order::{Factor, Order};
use crate::graph::{Binary, Builder, Id, Op, Reduction};

const F32: DType = DType::F32;

/// Reduces each `chunk` values along the middle axis of `[outer, len, inner]`.
#[derive(Clone, Copy)]
struct Stage {
    outer: usize,
    len: usize,
    inner: usize,
    chunk: usize,
}

/// The reduction of `x` along the `axes`, which has this `shape`.
pub(super) fn reduce_in_stages(
    builder: &mut Builder,
    reduction: Reduction,
    x: Id,
    axes: &[usize],
    shape: &[usize],
) -> Id {
    let order = Order::of(builder, x);
    let mut factors = order.in_memory();
    let is_partial = matches!(builder[builder.base(x)].op, Op::Reduce(..));
    let stages = stages(&mut factors, axes, is_partial);
    let ordered = order.apply(builder, x);
    let result = match reduction {
        Reduction::Sum | Reduction::Product | Reduction::Max | Reduction::Min => {
            stages.iter().fold(ordered, |x, stage| stage.apply(builder, reduction, x))
        }
        Reduction::SquaredDeviations if stages.iter().all(Stage::has_equal_chunks) => {
            merge_deviations(builder, ordered, &stages)
        }
        // Padding would count as values, so this takes two passes.
        Reduction::SquaredDeviations => {
            let sum = reduce_in_stages(builder, Reduction::Sum, x, axes, shape);
            let count = builder[x].len() / builder[sum].len();
            let mean = builder.with_constant(Binary::Div, sum, count as f64, F32);
            let deviations = builder.binary(Binary::Sub, x, mean, F32);
            let squares = builder.binary(Binary::Mul, deviations, deviations, F32);
            return reduce_in_stages(builder, Reduction::Sum, squares, axes, shape);
        }
    };
    let lens: Vec<_> = factors.iter().map(|factor| factor.len).collect();
    let result = builder.reshape(result, &lens);
    order.undo(builder, result, shape)
}

/// The squared deviations of a whole are those within its equal parts, plus those of the parts' means
/// for each value in a part. All are positive and at most the result, so none cancels or overflows.
fn merge_deviations(builder: &mut Builder, x: Id, stages: &[Stage]) -> Id {
    let (first, later) = stages.split_first().expect("a variance is of more than one value");
    let mut squares = first.apply(builder, Reduction::SquaredDeviations, x);
    let mut sums = first.apply(builder, Reduction::Sum, x);
    let mut count = first.chunk as f64;
    for stage in later {
        let means = builder.with_constant(Binary::Div, sums, count, F32);
        let of_means = stage.apply(builder, Reduction::SquaredDeviations, means);
        let between = builder.with_constant(Binary::Mul, of_means, count, F32);
        let within = stage.apply(builder, Reduction::Sum, squares);
        squares = builder.binary(Binary::Add, within, between, F32);
        sums = stage.apply(builder, Reduction::Sum, sums);
        count *= stage.chunk as f64;
    }
    squares
}

/// Takes the runs of neighbouring factors one by one, the longest first, and sets their lengths to 1.
/// If it `is_partial`, the values are the results of another reduction.
fn stages(factors: &mut [Factor], axes: &[usize], is_partial: bool) -> Vec<Stage> {
    let mut stages = Vec::new();
    loop {
        let len = |range: std::ops::Range<usize>| {
            factors[range].iter().map(|factor| factor.len).product::<usize>()
        };
        let is_reduced =
            |place: &usize| axes.contains(&factors[*place].axis) || factors[*place].len == 1;
        let run =
            |start: usize| start..start + (start..factors.len()).take_while(is_reduced).count();
        let longest = (0..factors.len()).map(run).max_by_key(|run| len(run.clone()));
        let Some(run) = longest.filter(|run| len(run.clone()) > 1) else { return stages };
        let [outer, mut rest, inner] = [0..run.start, run.clone(), run.end..factors.len()].map(len);
        while rest > 1 {
            let stage = Stage::new([outer, rest, inner], is_partial || !stages.is_empty());
            rest = stage.chunks();
            stages.push(stage);
        }
        factors[run].iter_mut().for_each(|factor| factor.len = 1);
    }
}

impl Stage {
    /// A long reduction with few results goes in chunks first, so that every multiprocessor has work.
    fn new([outer, len, inner]: [usize; 3], is_partial: bool) -> Self {
        const BLOCKS: usize = 768;
        const COLUMNS_IN_A_BLOCK: usize = 256;
        /// With longer blocks, much of the GPU would idle during the last of them.
        const MOST_IN_A_BLOCK: usize = 1 << 16;
        const FEW_ELEMENTS: usize = 1 << 15;
        const PARTIAL_RESULTS: usize = 1024;
        let wanted = match inner {
            _ if len * inner <= FEW_ELEMENTS || (is_partial && len <= PARTIAL_RESULTS) => len,
            1 if outer >= BLOCKS / 4 => len,
            1 => (outer * len / BLOCKS).max(FEW_ELEMENTS / 8),
            _ => {
                let rows = outer * len * inner.div_ceil(COLUMNS_IN_A_BLOCK) / BLOCKS;
                rows.min(MOST_IN_A_BLOCK / inner.min(COLUMNS_IN_A_BLOCK)).max(16).max(2048 / inner)
            }
        };
        let mut chunk = len;
        if 2 * wanted <= len {
            let divisors = (wanted / 2..=2 * wanted).filter(|divisor| len % divisor == 0);
            let fit = |divisor: &usize| (!divisor.is_multiple_of(8), divisor.abs_diff(wanted));
            chunk = divisors.min_by_key(fit).unwrap_or(wanted.next_multiple_of(8));
        }
        Self { outer, len, inner, chunk }
    }

    fn chunks(&self) -> usize {
        self.len.div_ceil(self.chunk)
    }

    fn has_equal_chunks(&self) -> bool {
        self.len.is_multiple_of(self.chunk)
    }

    fn apply(&self, builder: &mut Builder, reduction: Reduction, x: Id) -> Id {
        let Self { outer, len, inner, chunk } = *self;
        let dtype = if builder[x].dtype.is_float() { F32 } else { builder[x].dtype };
        let x = builder.reshape(x, &[outer, len, inner]);
        let padding = [(0, 0), (0, len.next_multiple_of(chunk) - len), (0, 0)];
        let x = builder.pad(x, &padding, reduction.identity());
        let rank = 2 + usize::from(inner > 1);
        let [from, to] = [chunk, 1].map(|middle| [outer * self.chunks(), middle, inner]);
        let x = builder.reshape(x, &from[..rank]);
        builder.add(Op::Reduce(reduction, vec![1]), &[x], &to[..rank], dtype)
    }
}
