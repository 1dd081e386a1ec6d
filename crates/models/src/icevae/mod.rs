//! The autoencoder.

mod blocks;
mod config;
mod decoder;
mod diffusers;
mod dropout;
mod encoder;
mod layers;
mod state;

use burn::module::Module;
use burn::nn::conv::Conv3d;
use burn::tensor::{Device, Distribution, FloatDType, Tensor};
pub use config::IceVaeConfig;
use decoder::Decoder;
use dropout::Dropout;
use encoder::Encoder;
use layers::{Maker, causal_conv};
use nilas_core::internal::check_memory;
use nilas_core::{Result, Seed, ensure};
use nilas_kernels::Autocast;
use nilas_kernels::compile::Scope;
use nilas_kernels::device::runs_ahead;
use nilas_precision::nn::zero_pad;
use nilas_precision::{cast, widen};
pub use state::Carry;
use state::State;

/// A sample from a posterior this wide is noise anyway, and beyond it the decoder's sums leave `f16`.
const MAX_F16_LATENT: f32 = 4096.0;

/// A causal 3D autoencoder: the function of diffusers' `AutoencoderKLWan`, in one pass over a clip.
///
/// Clips and latents are `[batch, channels, days, rows, columns]`. The model is ordinary Burn code,
/// which a GPU compiles, even outside a trainer. A clip of any size is padded to fit: with zeros in space, and with its last
/// day in time.
#[derive(Module, Debug)]
pub struct IceVae {
    encoder: Encoder,
    quant_conv: Conv3d,
    post_quant_conv: Conv3d,
    decoder: Decoder,
    #[module(skip)]
    config: IceVaeConfig,
    recompute: bool,
    /// diffusers' `latents_mean` and `latents_std`, which a loaded model only hands on.
    #[module(skip)]
    latent_statistics: serde_json::Map<String, serde_json::Value>,
}

/// A normal distribution over latents, with independent cells.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Posterior {
    /// The mean.
    pub mu: Tensor<5>,
    /// The logarithm of the variance.
    pub log_var: Tensor<5>,
}

impl Posterior {
    /// The latent that a draw of standard normal `noise` stands for.
    pub fn sample(&self, noise: Tensor<5>) -> Result<Tensor<5>> {
        let given = noise.dims();
        let needed = self.mu.dims();
        ensure!(given == needed, "the noise has the shape {given:?}, and the latent {needed:?}");
        Ok(self.mu.clone() + noise * (self.log_var.clone() * 0.5).exp())
    }
}

/// What a training pass gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The reconstruction, of the clip's size.
    pub recon: Tensor<5>,
    /// The distribution that its latent was drawn from.
    pub posterior: Posterior,
}

impl IceVaeConfig {
    /// A new model, whose weights depend on `seed` alone.
    pub fn init(&self, seed: Seed, device: &Device) -> Result<IceVae> {
        self.check()?;
        if !runs_ahead(device) {
            let mut counter = Maker::counting();
            self.build(&mut counter);
            // Training adds the gradient, twice, and AdamW's two moments.
            let copies = if device.is_autodiff() { 5 } else { 1 };
            check_memory(4 * copies * counter.count, || {
                format!(
                    "a model of {} parameters (dim = {}, dim_mult = {:?})",
                    counter.count, self.dim, self.dim_mult
                )
            })?;
        }
        Ok(self.build(&mut Maker::new(seed, device)))
    }

    fn build(&self, make: &mut Maker) -> IceVae {
        IceVae {
            encoder: Encoder::new(make, self),
            quant_conv: make.conv3d(2 * self.z_dim, 2 * self.z_dim, [1; 3]),
            post_quant_conv: make.conv3d(self.z_dim, self.z_dim, [1; 3]),
            decoder: Decoder::new(make, self),
            config: self.clone(),
            recompute: false,
            latent_statistics: serde_json::Map::new(),
        }
    }
}

impl IceVae {
    /// The model's shape.
    pub fn config(&self) -> &IceVaeConfig {
        &self.config
    }

    /// Whether training saves memory by computing norms, activations and upsampling again in the
    /// backward pass. On a CPU the convolutions after them are computed twice too.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// The distribution of a clip's latent.
    pub fn encode(&self, clip: Tensor<5>) -> Result<Posterior> {
        self.encode_with(clip, None, None)
    }

    /// The clip that a latent stands for, with any padding that encoding added.
    pub fn decode(&self, z: Tensor<5>) -> Result<Tensor<5>> {
        self.decode_with(z, None, None, None)
    }

    /// Encodes the next days of a series of any length, as [`encode`](Self::encode) would the whole.
    ///
    /// With `k` days to a latent frame, the first chunk has `1 + n·k` days and later ones `n·k`. The
    /// last may have any number.
    pub fn encode_next(&self, chunk: Tensor<5>, carry: &mut Carry) -> Result<Posterior> {
        let each = self.config.compression()[0];
        ensure!(
            !carry.has_ended,
            "only the last chunk may be short: the first has 1 + n·{each} days, and later ones n·{each}"
        );
        let is_short =
            !chunk.dims()[2].saturating_sub(carry.is_fresh().into()).is_multiple_of(each);
        self.encode_with(chunk, None, Some(carry)).inspect(|_| carry.has_ended = is_short)
    }

    /// Decodes the next frames of a latent, as [`decode`](Self::decode) would the whole.
    pub fn decode_next(&self, z: Tensor<5>, carry: &mut Carry) -> Result<Tensor<5>> {
        self.decode_with(z, None, None, Some(carry))
    }

    /// Decodes the mean of a clip's latent, to the clip's size.
    pub fn reconstruct(&self, clip: Tensor<5>) -> Result<Tensor<5>> {
        let size = clip.dims();
        self.decode_with(self.encode(clip)?.mu, Some(size), None, None)
    }

    /// A training pass. The latent's noise and the dropout masks depend on `seed` alone.
    pub fn forward(&self, clip: Tensor<5>, seed: Seed) -> Result<Output> {
        self.forward_with(clip, Some(seed))
    }

    /// Without a `seed` there is no dropout, and the noise comes from the device's generator.
    pub(crate) fn forward_with(&self, clip: Tensor<5>, seed: Option<Seed>) -> Result<Output> {
        let dropout = |half| seed.map(|seed| seed.derive(half, 0));
        let size = clip.dims();
        let device = clip.device();
        let posterior = self.encode_with(clip, dropout("encoder"), None)?;
        let noise = match seed {
            Some(seed) => {
                widen(seed.derive("noise", 0).rng().normal_tensor(posterior.mu.dims(), &device))
            }
            None => posterior.mu.random_like(Distribution::Normal(0.0, 1.0)),
        };
        let recon =
            self.decode_with(posterior.sample(noise)?, Some(size), dropout("decoder"), None)?;
        Ok(Output { recon, posterior })
    }

    fn state<'a>(&self, dropout_seed: Option<Seed>, carry: Option<&'a mut Carry>) -> State<'a> {
        let dropout = match dropout_seed {
            Some(seed) => Dropout { probability: self.config.dropout, seed },
            None => Dropout { probability: 0.0, seed: Seed(0) },
        };
        State::new(dropout, self.recompute, carry)
    }

    fn encode_with(
        &self,
        clip: Tensor<5>,
        dropout_seed: Option<Seed>,
        mut carry: Option<&mut Carry>,
    ) -> Result<Posterior> {
        check_input("clip", &clip, self.config.in_channels, &mut carry)?;
        let scope = Scope::unless_in_step(&clip.device());
        let mut state = self.state(dropout_seed, carry);
        let clip = self.pad(cast(clip), state.is_at_start());
        let moments = widen(causal_conv(&self.quant_conv, self.encoder.forward(clip, &mut state)?));
        state.finish();
        let z_dim = self.config.z_dim;
        let mu = moments.clone().narrow(1, 0, z_dim);
        let log_var = moments.narrow(1, z_dim, z_dim);
        scope.end()?;
        Ok(Posterior { mu, log_var })
    }

    /// The result is cropped to `size`, if that is given.
    fn decode_with(
        &self,
        mut z: Tensor<5>,
        size: Option<[usize; 5]>,
        dropout_seed: Option<Seed>,
        mut carry: Option<&mut Carry>,
    ) -> Result<Tensor<5>> {
        check_input("latent", &z, self.config.z_dim, &mut carry)?;
        let scope = Scope::unless_in_step(&z.device());
        if Autocast::current().products == FloatDType::F16 {
            z = z.clamp(-MAX_F16_LATENT, MAX_F16_LATENT);
        }
        let mut state = self.state(dropout_seed, carry);
        let z = causal_conv(&self.post_quant_conv, cast(z));
        let mut recon = self.decoder.forward(z, &mut state)?;
        state.finish();
        for (axis, len) in size.into_iter().flatten().enumerate().skip(2) {
            if len < recon.dims()[axis] {
                recon = recon.narrow(axis, 0, len);
            }
        }
        scope.end()?;
        Ok(widen(recon))
    }

    fn pad(&self, mut clip: Tensor<5>, is_at_start: bool) -> Tensor<5> {
        let [.., days, rows, columns] = clip.dims();
        let block = self.config.compression();
        let missing = |len: usize, axis: usize| len.next_multiple_of(block[axis]) - len;
        let days_after = missing(days - usize::from(is_at_start), 0);
        let below = missing(rows, 1);
        let right = missing(columns, 2);
        if days_after > 0 {
            let last = clip.clone().narrow(2, days - 1, 1).repeat_dim(2, days_after);
            clip = Tensor::cat(vec![clip, last], 2);
        }
        if below + right > 0 {
            clip = zero_pad(clip, [(0, 0), (0, 0), (0, 0), (0, below), (0, right)]);
        }
        clip
    }
}

fn check_input(
    name: &'static str,
    tensor: &Tensor<5>,
    channels: usize,
    carry: &mut Option<&mut Carry>,
) -> Result<()> {
    let dims = tensor.dims();
    ensure!(
        dims[1] == channels && !dims.contains(&0),
        "this model takes a {name} of the shape [batch, {channels}, days, rows, columns], not {dims:?}"
    );
    carry.as_mut().map_or(Ok(()), |carry| carry.check_chunk(name, dims))
}
