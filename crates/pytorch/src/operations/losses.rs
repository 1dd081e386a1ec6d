//! Loss functions.

use super::activations::log_sigmoid;
use super::arithmetic::{minimum, xlogy};
use super::reductions::norm;
use super::{Call, Operation, tensor};
use crate::value::{Kind, Value, require};

const NONE: i64 = 0;
const MEAN: i64 = 1;
const CLASSES: &str = "self target weight reduction ignore_index label_smoothing";

pub const OPERATIONS: &[Operation] = &[
    tensor("cross_entropy_loss", CLASSES, |call| {
        let input = call.input();
        let axis = usize::from(input.rank() > 1);
        negative_log_likelihood(call, input.log_softmax(axis))
    }),
    tensor("nll_loss nll_loss_nd nll_loss2d", CLASSES, |call| {
        negative_log_likelihood(call, call.input())
    }),
    tensor("mse_loss", "self target reduction", |call| reduce(call, error(call).square())),
    tensor("l1_loss", "self target reduction", |call| reduce(call, error(call).abs())),
    tensor("huber_loss", "self target reduction delta", |call| {
        reduce(call, huber(call, call.or("delta", 1.0)))
    }),
    tensor("smooth_l1_loss", "self target reduction beta", |call| match call.or("beta", 1.0) {
        0.0 => reduce(call, error(call).abs()),
        beta => reduce(call, huber(call, beta) / beta),
    }),
    tensor("binary_cross_entropy", "self target weight reduction", |call| {
        let (probability, target) = (call.input(), call.tensor("target"));
        let likelihood = bounded_log(probability.clone()) * &target
            + bounded_log(-probability + 1.0) * (-target + 1.0);
        reduce(call, weighted(call, -likelihood))
    }),
    tensor("binary_cross_entropy_with_logits", "self target weight pos_weight reduction", |call| {
        let (logits, target) = (call.input(), call.tensor("target"));
        let mut penalty = -log_sigmoid(logits.clone());
        if let Some(positive) = call.optional::<Value>("pos_weight") {
            penalty = penalty * ((positive - 1.0) * &target + 1.0);
        }
        reduce(call, weighted(call, (-target + 1.0) * logits + penalty))
    }),
    tensor("kl_div", "self target reduction log_target", |call| {
        let (input, target) = (call.input(), call.tensor("target"));
        let losses = match call.or("log_target", false) {
            true => target.clone().exp() * (target - input),
            false => xlogy(target.clone(), target.clone()) - target * input,
        };
        reduce(call, losses)
    }),
    tensor("margin_ranking_loss", "input1 input2 target margin reduction", |call| {
        let gap = (call.tensor("input2") - call.tensor("input1")) * call.tensor("target");
        reduce(call, (gap + call.or("margin", 0.0)).at_least(0.0))
    }),
    tensor("cosine_embedding_loss", "input1 input2 target margin reduction", |call| {
        let (a, b) = (call.tensor("input1"), call.tensor("input2"));
        let axes = [a.axis(-1)];
        let squares = |own: &Value| own.clone().square().sum(&axes) + 1e-12;
        let lengths = (squares(&a) * squares(&b)).sqrt();
        let (cosine, target) =
            (((a * b).sum(&axes) / lengths).squeeze(&axes), call.tensor("target"));
        let apart =
            (cosine.clone() - call.or("margin", 0.0)).at_least(0.0).replace(!target.equal(-1), 0.0);
        reduce(call, apart.replace(target.equal(1), -cosine + 1.0))
    }),
    tensor("triplet_margin_loss", "anchor positive negative margin p eps swap reduction", |call| {
        let distance = |a, b| {
            let differences = call.tensor(a) - call.tensor(b) + call.or("eps", 1e-6);
            let axes = [differences.axis(-1)];
            norm(differences, &axes, call.or("p", 2.0)).squeeze(&axes)
        };
        let mut apart = distance("anchor", "negative");
        if call.or("swap", false) {
            apart = minimum(apart, distance("positive", "negative"));
        }
        reduce(
            call,
            (distance("anchor", "positive") - apart + call.or("margin", 1.0)).at_least(0.0),
        )
    }),
    tensor("soft_margin_loss", "self target reduction", |call| {
        reduce(call, -log_sigmoid(call.input() * call.tensor("target")))
    }),
    tensor("poisson_nll_loss", "input target log_input full eps reduction", |call| {
        require!(!call.get::<bool>("full"), "Nilas lacks its option full");
        let (input, target) = (call.input(), call.tensor("target"));
        let losses = match call.get("log_input") {
            true => input.clone().exp() - target * input,
            false => input.clone() - target * (input + call.get::<f64>("eps")).log(),
        };
        reduce(call, losses)
    }),
];

fn reduce(call: &Call, losses: Value) -> Value {
    match call.or("reduction", MEAN) {
        NONE => losses,
        MEAN => losses.flatten().mean(&[0]).reshape(&[]),
        _ => losses.total(),
    }
}

fn weighted(call: &Call, losses: Value) -> Value {
    call.optional::<Value>("weight").into_iter().fold(losses, |losses, weight| losses * weight)
}

fn error(call: &Call) -> Value {
    call.input() - call.tensor("target")
}

fn huber(call: &Call, delta: f64) -> Value {
    let size = error(call).abs();
    ((size.clone() - 0.5 * delta) * delta).replace(size.less(delta), size.square() * 0.5)
}

/// PyTorch keeps this logarithm at -100 or above, so that a certain and wrong answer has a finite loss.
fn bounded_log(probability: Value) -> Value {
    let is_zero = probability.equal(0.0);
    probability.replace(is_zero.clone(), 1.0).log().replace(is_zero, -100.0).at_least(-100.0)
}

fn negative_log_likelihood(call: &Call, log_probabilities: Value) -> Value {
    let (target, smoothing) = (call.tensor("target"), call.or("label_smoothing", 0.0));
    let (rank, shape) = (log_probabilities.rank(), log_probabilities.shape().to_vec());
    let axis = usize::from(rank > 1);
    let class_weights = call.optional::<Value>("weight");
    let of_all_classes = || {
        let weights = class_weights.iter().map(|weights| weights.clone().along_axis(axis, rank));
        weights.fold(log_probabilities.clone(), |all, weights| all * weights)
    };
    if target.kind() == Kind::Float {
        let target = target * (1.0 - smoothing) + smoothing / shape[axis] as f64;
        return reduce(call, -(of_all_classes() * target).sum(&[axis]).squeeze(&[axis]));
    }

    let is_ignored = target.equal(call.or("ignore_index", -100));
    let classes = target.replace(is_ignored.clone(), 0);
    let mut losses =
        -log_probabilities.clone().gather(axis, classes.clone().unsqueeze(axis)).squeeze(&[axis]);
    let mut weights = (!is_ignored.clone()).float();
    if let Some(table) = &class_weights {
        let own = table.clone().select(0, classes);
        (losses, weights) = (losses * &own, weights * own);
    }
    if smoothing > 0.0 {
        losses = losses * (1.0 - smoothing)
            - of_all_classes().mean(&[axis]).squeeze(&[axis]) * smoothing;
    }
    let losses = losses.replace(is_ignored, 0.0);
    match call.or("reduction", MEAN) {
        MEAN => losses.total() / weights.total(),
        _ => reduce(call, losses),
    }
}
