//! The loss of connectionist temporal classification (CTC), and its gradient.
//!
//! A target's states are its labels, with a blank before, between and after them. An alignment is in one
//! state in each frame. Only the recursion over the frames is a kernel of its own.

use burn_ir::TensorIr;
use burn_std::DType::{F32, I32};

use super::term::{Composer, Term};
use crate::calls::alignments::Alignments;
use crate::graph::{Op, Reduction, Unary};

/// Each term has three axes: the batch, the frames and the states.
pub(super) struct Ctc<'a> {
    classes: usize,
    /// The class of each state. The states beyond a target's length are blanks.
    labels: Term<'a>,
    /// The logarithm of the probability of each state's class.
    emissions: Term<'a>,
    frame_counts: Term<'a>,
    state_counts: Term<'a>,
}

impl<'a> Ctc<'a> {
    pub fn new(composer: Composer<'a>, operands: [&TensorIr; 4], blank: usize) -> Self {
        let [frames, batch, classes] = operands[0].shape.dims();
        let longest = operands[1].shape[1];
        let [log_probabilities, _, input_lengths, target_lengths] =
            operands.map(|tensor| composer.value(tensor));
        let [input_lengths, target_lengths] =
            [input_lengths, target_lengths].map(|lengths| lengths.cast(I32).along([0, 3]));
        let targets = composer.value(operands[1]).cast(I32).reshape(&[batch, 1, longest]);

        let state_counts = target_lengths * 2 + 1;
        let states = composer.count(2 * longest + 1, [2, 3], I32);
        let is_label = (states & 1).equals(1) & states.is_below(state_counts);
        let labels = targets.gather(2, (states / 2).min(longest - 1)).only_if(is_label, blank);
        let emissions = log_probabilities.permute(&[1, 0, 2]).gather(2, labels).stored(&[0, 1, 2]);
        // The CPU backend also takes at least one frame, and no more than there are.
        let frame_counts = input_lengths.max(1).min(frames);
        Self { classes, labels, emissions, frame_counts, state_counts }
    }

    fn alignments(&self, is_reversed: bool) -> Term<'a> {
        let inputs = [self.emissions, self.labels, self.frame_counts, self.state_counts];
        let op = Op::fused(Alignments { is_reversed });
        self.emissions.composer.add(op, &inputs, &self.emissions.shape(), F32)
    }

    /// It is infinite for a target that no alignment gives.
    pub fn loss(&self) -> Term<'a> {
        let last_frame = (self.alignments(false) + self.emissions).gather(1, self.frame_counts - 1);
        let [blank, label] = [1, 2].map(|back| last_frame.gather(2, self.state_counts - back));
        let label = label.only_if(self.state_counts.is_above(1), f64::NEG_INFINITY);
        let most = blank.max(label);
        let sum = most + (blank.min(label) - most).unary(Unary::Exp).call("log1pf");
        -sum.unless(most.unary(Unary::IsInf), most)
    }

    /// It is the true gradient, as on the CPU. PyTorch adds the probabilities to it, which the gradient
    /// of `log_softmax` takes away again. An infinite loss has a gradient of 0.
    pub fn gradient(&self, of_loss: Term<'a>) -> Term<'a> {
        let composer = of_loss.composer;
        let [batch, frames, states] = self.emissions.shape()[..] else {
            unreachable!("it has 3 axes")
        };
        let loss = self.loss();
        let state = composer.count(states, [2, 3], I32);
        let is_used = composer.count(frames, [1, 3], I32).is_below(self.frame_counts)
            & state.is_below(self.state_counts)
            & !loss.unary(Unary::IsInf);
        let logarithms = self.alignments(false) + loss + self.alignments(true) + self.emissions;
        let posteriors = logarithms.unary(Unary::Exp).only_if(is_used, 0);

        // Each class's sum is kept at its first state. The classes then gather their sums, so that the
        // gradient, which is mostly zeros, needn't be stored.
        let has_class = self.labels.equals(composer.count(self.classes, [1, 3], I32));
        let firsts = state.only_if(has_class, states).reduce(Reduction::Min, &[2]).transpose();
        let rows = composer.count(batch, [0, 3], I32) * states + firsts.gather(2, self.labels);
        let by_state = [batch * states, frames];
        let zeros = composer.constant(0.0, &by_state, F32);
        let sums = zeros.add_rows(rows, posteriors.transpose().reshape(&by_state));
        let sums = sums.reshape(&[batch, states, frames]).transpose();
        let of_classes = sums.gather(2, firsts).only_if(firsts.is_below(states), 0);
        (of_classes * -of_loss.along([0, 3])).permute(&[1, 0, 2])
    }
}
