//! Attention over each frame's pixels, from an engine's matrix products.

use burn::tensor::activation::softmax;
use burn::tensor::{FloatDType, Tensor};

use super::Value;
use super::operation::{Backward, Forward, Operation, Properties, Twin};
use crate::base::error::{Result, ensure};
use crate::base::geometry::{Dims, Matrices, View, volume};
use crate::engine::Engine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    /// Of the result: the input has three times the channels.
    dims: Dims,
}

impl Value<'_> {
    /// One head of attention over the pixels of each frame. The channels hold queries, keys and
    /// values, a third each. Memory grows with the square of a frame's pixels.
    pub fn attention(self) -> Self {
        self.record(|mut dims| {
            ensure!(dims[4] % 3 == 0, "{} channels don't split into three", dims[4]);
            dims[4] /= 3;
            Ok((Attention { dims }, vec![], dims))
        })
    }
}

impl Attention {
    fn scale(&self) -> f32 {
        (self.dims[4] as f32).sqrt().recip()
    }

    /// The result, as one matrix of pixels and channels for each frame.
    fn output(&self) -> Matrices {
        let [batch, frames, rows, columns, channels] = self.dims;
        Matrices::dense(batch * frames, rows * columns, channels)
    }

    /// The scores and the probabilities, as one square matrix for each frame.
    fn square(&self) -> Matrices {
        let output = self.output();
        Matrices::dense(output.count, output.rows, output.rows)
    }

    /// Queries, keys and values, where they lie in the input.
    fn thirds(&self) -> [Matrices; 3] {
        let channels = self.dims[4];
        [0, 1, 2].map(|third| Matrices {
            pitch: 3 * channels,
            offset: third * channels,
            ..self.output()
        })
    }
}

impl Operation for Attention {
    fn properties(&self) -> Properties {
        Properties { needs_first_input: true, ..Properties::LINEAR }
    }

    fn twin(&self, twin: &Twin) -> Tensor<5> {
        let [batch, frames, rows, columns, channels] = self.dims;
        let tokens = twin.input(0).reshape([batch * frames, rows * columns, 3 * channels]);
        let [queries, keys, values] =
            [0, 1, 2].map(|third| tokens.clone().narrow(2, third * channels, channels));
        let scores = queries.matmul(keys.transpose()) / (channels as f64).sqrt();
        twin.round(softmax(scores, 2).matmul(values).reshape(self.dims))
    }

    fn forward<E: Engine>(&self, forward: &mut Forward<E>) -> Result<E::Buffer> {
        let engine = &mut *forward.engine;
        let input = &forward.inputs[0];
        let [queries, keys, values] = self.thirds();
        let scores = engine.matmul(
            (input, queries),
            (input, keys.transpose()),
            self.scale(),
            FloatDType::F32,
        )?;
        let probs = engine.softmax(&scores, self.square().columns, forward.dtype)?;
        let output = engine.matmul((&probs, self.square()), (input, values), 1.0, forward.dtype)?;
        forward.saved.push(probs);
        Ok(output)
    }

    fn backward<E: Engine>(&self, backward: &mut Backward<E>) -> Result<()> {
        let input = &backward.first_input()?;
        let Backward { dy, dtype, .. } = *backward;
        let probs = &backward.saved[0];
        let engine = &mut *backward.engine;
        let [queries, keys, values] = self.thirds();
        let square = self.square();
        let d_probs = engine.matmul(
            (dy, self.output()),
            (input, values.transpose()),
            1.0,
            FloatDType::F32,
        )?;
        let d_scores = engine.softmax_gradient(probs, &d_probs, square.columns)?;
        let thirds = [
            engine.matmul((&d_scores, square), (input, keys), self.scale(), dtype)?,
            engine.matmul(
                (&d_scores, square.transpose()),
                (input, queries),
                self.scale(),
                dtype,
            )?,
            engine.matmul((probs, square.transpose()), (dy, self.output()), 1.0, dtype)?,
        ];
        let channels = self.dims[4];
        let mut joined = self.dims;
        joined[4] *= 3;
        let place = |third: usize| View::dense(joined).narrow(4, third * channels, channels);
        let parts = [0, 1, 2].map(|third| (&thirds[third], place(third)));
        let dx = engine.scatter(&parts, volume(&joined))?;
        backward.add(0, dx)
    }
}
