//! The model folder, which is that of diffusers' `AutoencoderKLWan`.

use std::path::Path;

use burn::tensor::Device;
use nilas_core::{Error, Result, Seed, Weights, ensure, files};
use serde_json::{Map, Value, json};

use super::{IceVae, IceVaeConfig};

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
const CLASS: &str = "AutoencoderKLWan";
/// diffusers passes over keys that start with an underscore.
const VERSION_KEY: &str = "_nilas_format_version";
const FORMAT_VERSION: u64 = 1;

/// Each setting's name there and here.
const NAMES: [(&str, &str); 9] = [
    ("in_channels", "in_channels"),
    ("out_channels", "out_channels"),
    ("base_dim", "dim"),
    ("z_dim", "z_dim"),
    ("dim_mult", "dim_mult"),
    ("num_res_blocks", "num_res_blocks"),
    ("attn_scales", "attn_scales"),
    ("temperal_downsample", "temporal_downsample"),
    ("dropout", "dropout"),
];

impl IceVae {
    /// Writes `config.json` and `diffusion_pytorch_model.safetensors`. Equal weights give equal bytes.
    ///
    /// It warns of settings for which diffusers won't compute the same.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let config = &self.config;
        let [days, side, _] = config.compression();
        if !config.attn_scales.is_empty() || days > 4 {
            nilas_core::internal::warn(format!(
                "diffusers won't compute the same from {}: it matches only with empty attn_scales \
                 and at most two halvings in temporal_downsample",
                folder.display()
            ));
        }
        let mut theirs = json!({
            "_class_name": CLASS,
            VERSION_KEY: FORMAT_VERSION,
            "latents_mean": vec![0.0; config.z_dim],
            "latents_std": vec![1.0; config.z_dim],
            "scale_factor_temporal": days,
            "scale_factor_spatial": side,
        });
        self.latent_statistics.iter().for_each(|(name, values)| theirs[name] = values.clone());
        let ours = serde_json::to_value(config)?;
        NAMES.iter().for_each(|(there, here)| theirs[there] = ours[here].clone());
        let weights = Weights::of(self).to_data()?;
        files::write_tensors(&folder.join(WEIGHTS), &weights, &[("format", "pt")])?;
        files::write(&folder.join(CONFIG), format!("{theirs:#}\n").as_bytes())
    }

    /// Reads a folder that [`save`](Self::save) or diffusers wrote.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let config_path = folder.as_ref().join(CONFIG);
        let weights_path = folder.as_ref().join(WEIGHTS);
        let config = parse_config(&files::read_text(&config_path)?);
        let (config, latent_statistics) =
            config.map_err(|cause| Error::read_failed(&config_path, cause))?;
        let stored = files::read_tensors(&weights_path)?.tensors;
        // So that a wrong size in the small file can't ask for more memory than the large one holds.
        let widest = config.dim * config.dim_mult.iter().max().unwrap_or(&1);
        let largest = stored.values().map(|data| data.num_elements()).max().unwrap_or(0);
        if largest < 27 * widest * widest {
            let cause = format!("{CONFIG} gives a layer {widest} channels, and no weight has them");
            return Err(Error::reading(&weights_path, cause));
        }
        let mut model = Self { latent_statistics, ..config.init(Seed(0), device)? };
        Weights::load(&mut model, stored).map_err(|cause| Error::reading(&weights_path, cause))?;
        Ok(model)
    }
}

fn parse_config(text: &str) -> Result<(IceVaeConfig, Map<String, Value>)> {
    let theirs: Value = serde_json::from_str(text)?;
    let class = &theirs["_class_name"];
    let version = &theirs[VERSION_KEY];
    ensure!(theirs.is_object(), "it is no JSON object");
    ensure!(class.is_null() || class == CLASS, "it describes {class}, not {CLASS}");
    ensure!(
        version.is_null() || version == FORMAT_VERSION,
        "its format is version {version}, and this Nilas reads {FORMAT_VERSION}"
    );
    let decoder_dim = &theirs["decoder_base_dim"];
    ensure!(
        theirs["is_residual"] != true
            && theirs["patch_size"].is_null()
            && (decoder_dim.is_null() || *decoder_dim == theirs["base_dim"]),
        "is_residual, patch_size and decoder_base_dim belong to Wan 2.2, and IceVAE is Wan 2.1"
    );
    // What is left out has diffusers' default, which is ours but for the channels.
    let mut ours = json!({ "in_channels": 3, "out_channels": 3 });
    for (there, here) in NAMES {
        if let Some(value) = theirs.get(there).or(theirs.get(here)) {
            ours[here] = value.clone();
        }
    }
    let config: IceVaeConfig = serde_json::from_value(ours)?;
    config.check()?;
    let kept = ["latents_mean", "latents_std"].into_iter();
    Ok((config, kept.filter_map(|name| Some((name.into(), theirs.get(name)?.clone()))).collect()))
}
