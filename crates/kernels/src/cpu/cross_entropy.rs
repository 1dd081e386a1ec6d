use burn::tensor::{Int, Tensor};
use rayon::prelude::*;

use super::math::exponentiate;
use super::operand::{Dense, Outcome, result};
use super::parallel::{TASK, vectorized, zeros};

/// The mean loss of the samples whose class isn't `ignored`, or 0 if there are none. It doesn't
/// apply to a class that the logits don't have.
pub fn cross_entropy(logits: &Tensor<2>, classes: &Tensor<1, Int>, ignored: i64) -> Outcome {
    let [rows, columns] = logits.dims();
    let x = Dense::of(logits).filter(|_| classes.dims() == [rows])?;
    let place = |class: i64| match class == ignored {
        true => Some(None),
        false => usize::try_from(class).ok().filter(|&class| class < columns).map(Some),
    };
    let classes = classes.to_data().iter().map(place).collect::<Option<Vec<_>>>()?;
    let share = (classes.iter().flatten().count().max(1) as f32).recip();

    let mut slopes = zeros(x.len());
    let samples = slopes.par_chunks_mut(columns).zip(x.par_chunks(columns)).zip(&classes);
    let losses = samples.with_min_len(TASK.div_ceil(columns)).map(|((slopes, x), class)| {
        let Some(class) = *class else { return 0.0 };
        vectorized!({
            slopes.copy_from_slice(x);
            let (top, total) = exponentiate(slopes);
            let gain = share / total;
            slopes.iter_mut().for_each(|slope| *slope *= gain);
            slopes[class] -= share;
            f64::from(total.ln() - (x[class] - top))
        })
    });
    let loss = losses.collect::<Vec<_>>().iter().sum::<f64>() as f32 * share;
    result((vec![loss], [1]), [Some(logits.clone().into())], move |dy, _| {
        if dy[0] != 1.0 {
            slopes
                .par_chunks_mut(TASK)
                .for_each(|slopes| slopes.iter_mut().for_each(|slope| *slope *= dy[0]));
        }
        vec![Some(slopes)]
    })
}
