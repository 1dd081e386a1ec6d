//! Attention over each frame's pixels, from an engine's matrix products.

use burn::tensor::FloatDType;

use super::engine::Engine;
use super::geometry::{Dims, Matrices, View, volume};
use crate::error::Result;

pub(super) struct Attention {
    /// Of the result: the input has three times the channels.
    dims: Dims,
    dtype: FloatDType,
    scale: f32,
    mixed: Matrices,
    shares: Matrices,
}

impl Attention {
    pub fn new(dims: Dims, dtype: FloatDType) -> Self {
        let (frames, pixels, channels) = (dims[0] * dims[1], dims[2] * dims[3], dims[4]);
        Self {
            dims,
            dtype,
            scale: (channels as f32).sqrt().recip(),
            mixed: Matrices::dense(frames, pixels, channels),
            shares: Matrices::dense(frames, pixels, pixels),
        }
    }

    /// Queries, keys and values, where they lie in the input.
    fn thirds(&self) -> [Matrices; 3] {
        let channels = self.dims[4];
        [0, 1, 2].map(|third| Matrices {
            pitch: 3 * channels,
            offset: third * channels,
            ..self.mixed
        })
    }

    /// The result, and each pixel's shares of the others, which the backward pass needs.
    pub fn forward<E: Engine>(
        &self,
        engine: &mut E,
        input: &E::Buffer,
    ) -> Result<(E::Buffer, E::Buffer)> {
        let [queries, keys, values] = self.thirds();
        let scores = engine.matmul(
            (input, queries),
            (input, keys.transpose()),
            self.scale,
            FloatDType::F32,
        )?;
        let shares = engine.softmax(&scores, self.shares.columns, self.dtype)?;
        let mixed = engine.matmul((&shares, self.shares), (input, values), 1.0, self.dtype)?;
        Ok((mixed, shares))
    }

    pub fn backward<E: Engine>(
        &self,
        engine: &mut E,
        dy: &E::Buffer,
        input: &E::Buffer,
        shares: &E::Buffer,
    ) -> Result<E::Buffer> {
        let [queries, keys, values] = self.thirds();
        let (square, dtype) = (self.shares, self.dtype);
        let d_shares =
            engine.matmul((dy, self.mixed), (input, values.transpose()), 1.0, FloatDType::F32)?;
        let d_scores = engine.softmax_gradient(shares, &d_shares, square.columns)?;
        let thirds = [
            engine.matmul((&d_scores, square), (input, keys), self.scale, dtype)?,
            engine.matmul((&d_scores, square.transpose()), (input, queries), self.scale, dtype)?,
            engine.matmul((shares, square.transpose()), (dy, self.mixed), 1.0, dtype)?,
        ];
        let (mut joined, channels) = (self.dims, self.dims[4]);
        joined[4] *= 3;
        let place = |third: usize| View::dense(joined).narrow(4, third * channels, channels);
        engine.scatter(&[0, 1, 2].map(|third| (&thirds[third], place(third))), volume(&joined))
    }
}
