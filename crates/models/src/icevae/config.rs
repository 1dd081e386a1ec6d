use nilas_core::{Result, ensure};
use serde::{Deserialize, Serialize};

const MAX_WIDTH: usize = 4096;
const MAX_LEVELS: usize = 8;
const MAX_BLOCKS: usize = 32;

/// The shape of an [`IceVae`](super::IceVae), in the terms of the Wan 2.1 video VAE.
///
/// The default is that model's size, for one variable.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct IceVaeConfig {
    /// The variables in a clip.
    pub in_channels: usize,
    /// The variables in a reconstruction.
    pub out_channels: usize,
    /// The channels after the first convolution.
    pub dim: usize,
    /// The channels of the latent.
    pub z_dim: usize,
    /// Each level's channels, as a multiple of `dim`. Rows and columns halve between levels.
    pub dim_mult: Vec<usize>,
    /// The residual blocks of an encoder level. A decoder level has one more.
    pub num_res_blocks: usize,
    /// The scales at which each residual block is followed by attention. Encoder level `l` has the
    /// scale `2^-l`; the decoder starts at `2^-(levels - 2)` and doubles.
    pub attn_scales: Vec<f64>,
    /// For each step between levels, whether time halves too.
    #[serde(alias = "temperal_downsample")]
    pub temporal_downsample: Vec<bool>,
    /// The probability of dropout after each residual block's second SiLU.
    pub dropout: f64,
}

impl Default for IceVaeConfig {
    fn default() -> Self {
        Self {
            in_channels: 1,
            out_channels: 1,
            dim: 96,
            z_dim: 16,
            dim_mult: vec![1, 2, 4, 4],
            num_res_blocks: 2,
            attn_scales: Vec::new(),
            temporal_downsample: vec![false, true, true],
            dropout: 0.0,
        }
    }
}

impl IceVaeConfig {
    /// The days, rows and columns that one cell of the latent stands for. The first day has a
    /// frame of its own.
    pub fn compression(&self) -> [usize; 3] {
        let halvings = self.temporal_downsample.iter().filter(|&&halves| halves).count();
        let side = 2usize.saturating_pow(self.temporal_downsample.len() as u32);
        [2usize.saturating_pow(halvings as u32), side, side]
    }

    /// Checks that a model can be built.
    pub fn check(&self) -> Result<()> {
        let levels = self.dim_mult.len();
        let widths = self.dim_mult.iter().map(|mult| mult.saturating_mul(self.dim));
        let sizes = [
            ("in_channels", self.in_channels, MAX_WIDTH),
            ("out_channels", self.out_channels, MAX_WIDTH),
            ("dim", self.dim, MAX_WIDTH),
            ("z_dim", self.z_dim, MAX_WIDTH),
            ("num_res_blocks", self.num_res_blocks, MAX_BLOCKS),
            ("the length of dim_mult", levels, MAX_LEVELS),
        ];
        let widths = widths.map(|width| ("dim times each of dim_mult", width, MAX_WIDTH));
        for (name, value, most) in sizes.into_iter().chain(widths) {
            ensure!((1..=most).contains(&value), "{name} must be from 1 to {most}, not {value}");
        }
        ensure!(
            self.dim_mult[1..].iter().all(|mult| mult * self.dim > 1),
            "the decoder halves the channels between levels, so dim must be at least 2"
        );
        ensure!(
            self.temporal_downsample.len() == levels - 1,
            "dim_mult has {levels} levels, so temporal_downsample needs {} entries, not {}",
            levels - 1,
            self.temporal_downsample.len()
        );
        let scales: Vec<_> = (-1..levels as i32).map(|level| 0.5f64.powi(level)).collect();
        for scale in &self.attn_scales {
            ensure!(scales.contains(scale), "attn_scales has {scale}; the scales are {scales:?}");
        }
        let dropout = self.dropout;
        ensure!(
            (0.0..1.0).contains(&dropout),
            "dropout must be at least 0 and below 1, not {dropout}"
        );
        Ok(())
    }

    /// Whether the level with the scale `2^-halvings` has attention.
    pub(super) fn attends_at(&self, halvings: i32) -> bool {
        self.attn_scales.contains(&0.5f64.powi(halvings))
    }
}
