use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;
use nilas_core::internal::guarded;
use nilas_core::{Error, Result, Rng, ensure};
use nilas_data::ndarray::Array3;

use crate::decode::decode;
use crate::rand_augment::{self, MOST_MAGNITUDE};

const MAX_SIDE: usize = 8192;

/// Makes a sample of a picture's file: decodes, crops, resizes, flips and normalizes it, as
/// torchvision's transforms of the same names do.
///
/// A picture is turned upright by its EXIF orientation, and loses any alpha channel. One of more
/// than 2²⁷ pixels is refused before it is decoded.
#[derive(Clone, Copy, Debug)]
pub struct Transform {
    crop: Crop,
    height: usize,
    width: usize,
    bicubic: bool,
    flip: bool,
    /// The number of operations, and their magnitude.
    rand_augment: (u32, u32),
    mean: [f32; 3],
    std: [f32; 3],
}

#[derive(Clone, Copy, Debug)]
enum Crop {
    Whole,
    Center { shorter_side: usize },
    Random { area: (f64, f64) },
}

/// A part of a picture: left, top, width and height, in its pixels.
type Region = [f64; 4];

impl Transform {
    /// Stretches the whole picture to this size.
    pub fn resize(height: usize, width: usize) -> Self {
        let (mean, std) = ([0.0; 3], [1.0; 3]);
        Self {
            crop: Crop::Whole,
            height,
            width,
            bicubic: false,
            flip: false,
            rand_augment: (0, 0),
            mean,
            std,
        }
    }

    /// Resizes the picture until its shorter side is `shorter_side`, and takes a square of `size`
    /// from the middle.
    pub fn center_crop(shorter_side: usize, size: usize) -> Self {
        Self { crop: Crop::Center { shorter_side }, ..Self::resize(size, size) }
    }

    /// Takes a random part, with 8% to 100% of the area and sides within 4 to 3, and resizes it to
    /// a square of `size`.
    pub fn random_resized_crop(size: usize) -> Self {
        Self::random_resized_crop_of(size, (0.08, 1.0))
    }

    /// As [`random_resized_crop`](Self::random_resized_crop), with the least and the most `area`.
    pub fn random_resized_crop_of(size: usize, area: (f64, f64)) -> Self {
        Self { crop: Crop::Random { area }, ..Self::resize(size, size) }
    }

    /// Whether it interpolates bicubically, and not bilinearly. Both antialias.
    pub fn bicubic(self, bicubic: bool) -> Self {
        Self { bicubic, ..self }
    }

    /// Whether half of the samples are mirrored left to right.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Applies so many random operations after the crop, at a magnitude from 0 to 30, as torchvision's
    /// `RandAugment` does. Its defaults are 2 and 9.
    pub fn rand_augment(self, num_ops: u32, magnitude: u32) -> Self {
        Self { rand_augment: (num_ops, magnitude), ..self }
    }

    /// Subtracts `mean` from red, green and blue, which run from 0 to 1, and divides by `std`.
    pub fn normalize(self, mean: [f32; 3], std: [f32; 3]) -> Self {
        Self { mean, std, ..self }
    }

    /// Normalizes by ImageNet's statistics.
    pub fn imagenet(self) -> Self {
        self.normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    }

    /// The sample, as `[3, height, width]`, for the bytes of a `file`.
    pub fn apply(&self, file: &[u8], rng: &mut Rng) -> Result<Array3<f32>> {
        self.check()?;
        let picture = guarded(|| decode(file))?;
        let (width, height) = picture.dimensions();
        let [left, top, across, down] = self.region(width.into(), height.into(), rng);
        let filter = if self.bicubic { FilterType::CatmullRom } else { FilterType::Bilinear };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let source =
            ImageRef::new(width, height, &picture, PixelType::U8x3).map_err(Error::failed)?;
        let mut resized = Image::new(self.width as u32, self.height as u32, PixelType::U8x3);
        Resizer::new()
            .resize(&source, &mut resized, &options.crop(left, top, across, down))
            .map_err(Error::failed)?;
        let mut picture = RgbImage::from_raw(resized.width(), resized.height(), resized.into_vec())
            .ok_or_else(|| Error::failed("the resized picture has too few pixels"))?;
        for _ in 0..self.rand_augment.0 {
            picture = rand_augment::apply_one(picture, self.rand_augment.1, rng);
        }
        self.to_planes(&picture, self.flip && rng.uniform() < 0.5)
    }

    /// It is stored with a run, so unlike `Debug` it must stay as it is.
    pub(crate) fn identity(&self) -> String {
        let Self { crop, height, width, bicubic, flip, rand_augment, mean, std } = self;
        let crop = match crop {
            Crop::Whole => "whole".to_owned(),
            Crop::Center { shorter_side } => format!("centre of {shorter_side}"),
            Crop::Random { area: (least, most) } => format!("{least} to {most} of the area"),
        };
        let augmentation = match rand_augment {
            (0, _) => String::new(),
            (count, magnitude) => format!(", {count} operations at {magnitude}"),
        };
        format!(
            "{crop} at {height} × {width}, bicubic {bicubic}, flip {flip}, {mean:?} ± {std:?}{augmentation}"
        )
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { height, width, mean, std, .. } = *self;
        ensure!(
            [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)),
            "a sample's sides must be from 1 to {MAX_SIDE}, not {height} × {width}"
        );
        ensure!(
            mean.iter().all(|mean| mean.is_finite())
                && std.iter().all(|std| std.is_normal() && *std > 0.0),
            "can't normalize by the mean {mean:?} and the deviation {std:?}"
        );
        let (count, magnitude) = self.rand_augment;
        ensure!(
            count <= 100 && magnitude <= MOST_MAGNITUDE,
            "RandAugment takes up to 100 operations and a magnitude up to {MOST_MAGNITUDE}, not {count} and {magnitude}"
        );
        match self.crop {
            Crop::Whole => {}
            Crop::Center { shorter_side } => ensure!(
                (width..=MAX_SIDE).contains(&shorter_side),
                "a centre crop of {width} needs a shorter side from {width} to {MAX_SIDE}, not {shorter_side}"
            ),
            Crop::Random { area: (least, most) } => ensure!(
                0.0 < least && least <= most && most <= 1.0,
                "a crop's area must be a range above 0 and up to 1, not {least} to {most}"
            ),
        }
        Ok(())
    }

    fn region(&self, width: f64, height: f64, rng: &mut Rng) -> Region {
        match self.crop {
            Crop::Whole => [0.0, 0.0, width, height],
            Crop::Random { area } => random_region(width, height, area, rng),
            Crop::Center { shorter_side } => {
                let size = self.width as f64;
                // Only what the crop keeps is resized, on the grid of the whole resized picture.
                let along = |side: f64| {
                    let resized = (shorter_side as f64 * side / width.min(height)).floor();
                    let start = ((resized - size) / 2.0).round_ties_even() * side / resized;
                    (start, (size * side / resized).min((side - start).next_down()))
                };
                let ((left, across), (top, down)) = (along(width), along(height));
                [left, top, across, down]
            }
        }
    }

    fn to_planes(self, pixels: &[u8], is_flipped: bool) -> Result<Array3<f32>> {
        let mut values = Vec::with_capacity(pixels.len());
        let (pixels, _) = pixels.as_chunks::<3>();
        for channel in 0..3 {
            let scale = 1.0 / (255.0 * self.std[channel]);
            let shift = self.mean[channel] / self.std[channel];
            values.extend(pixels.iter().map(|pixel| f32::from(pixel[channel]) * scale - shift));
        }
        if is_flipped {
            values.chunks_exact_mut(self.width).for_each(<[f32]>::reverse);
        }
        Array3::from_shape_vec([3, self.height, self.width], values).map_err(Error::failed)
    }
}

fn random_region(width: f64, height: f64, (least, most): (f64, f64), rng: &mut Rng) -> Region {
    const WIDEST: f64 = 4.0 / 3.0;
    const TRIES: usize = 10;
    for _ in 0..TRIES {
        let area = width * height * (least + (most - least) * f64::from(rng.uniform()));
        let ratio = WIDEST.powf(2.0 * f64::from(rng.uniform()) - 1.0);
        let (across, down) = ((area * ratio).sqrt().round(), (area / ratio).sqrt().round());
        if (1.0..=width).contains(&across) && (1.0..=height).contains(&down) {
            let mut start = |room: f64| rng.below(room as usize + 1) as f64;
            return [start(width - across), start(height - down), across, down];
        }
    }
    // The picture is too narrow for such a part, so it gives the largest that has such sides.
    let across = width.min((height * WIDEST).round());
    let down = height.min((width * WIDEST).round());
    [((width - across) / 2.0).floor(), ((height - down) / 2.0).floor(), across, down]
}
