//! RandAugment, with the operations and strengths of torchvision's.

use image::{Rgb, RgbImage};
use nilas_core::Rng;

/// The strongest magnitude, on torchvision's scale.
pub(crate) const MOST_MAGNITUDE: u32 = 30;

/// Applies one of fourteen operations, which is chosen at random.
pub(crate) fn apply_one(picture: RgbImage, magnitude: u32, rng: &mut Rng) -> RgbImage {
    let strength = magnitude as f32 / MOST_MAGNITUDE as f32;
    let signed = if rng.uniform() < 0.5 { -strength } else { strength };
    let (width, height) = (picture.width() as f32, picture.height() as f32);
    let shift = |side: f32| (150.0 / 331.0 * side * signed).trunc();
    let (shear, factor) = (0.3 * signed, 1.0 + 0.9 * signed);
    match rng.below(14) {
        0 => picture,
        1 => warp(&picture, |x, y| (x + shear * y, y)),
        2 => warp(&picture, |x, y| (x, y + shear * x)),
        3 => warp(&picture, |x, y| (x - shift(width), y)),
        4 => warp(&picture, |x, y| (x, y - shift(height))),
        5 => {
            let (sin, cos) = (30.0 * signed).to_radians().sin_cos();
            warp(&picture, |x, y| {
                let (x, y) = (x - width / 2.0, y - height / 2.0);
                (cos * x - sin * y + width / 2.0, sin * x + cos * y + height / 2.0)
            })
        }
        6 => blend(&picture, factor, |_, _| [0.0; 3]),
        7 => blend(&picture, factor, |x, y| [grey(&picture[(x, y)]); 3]),
        8 => {
            let total: f64 = picture.pixels().map(|pixel| f64::from(grey(pixel))).sum();
            let mean = (total / f64::from(width * height)).round() as f32;
            blend(&picture, factor, |_, _| [mean; 3])
        }
        9 => blend(&picture, factor, |x, y| smoothed(&picture, x, y)),
        10 => {
            let dropped_bits = (4.0 * strength).round_ties_even() as u8;
            map_levels(picture, |_| {
                std::array::from_fn(|level| (level as u8) >> dropped_bits << dropped_bits)
            })
        }
        11 => {
            let solarize =
                |level| if level as f32 >= 255.0 * (1.0 - strength) { 255 - level } else { level };
            map_levels(picture, |_| std::array::from_fn(|level| solarize(level) as u8))
        }
        12 => map_levels(picture, stretched),
        _ => map_levels(picture, equalized),
    }
}

/// `source` says where each pixel's centre comes from. Whatever comes from outside is black.
fn warp(picture: &RgbImage, source: impl Fn(f32, f32) -> (f32, f32)) -> RgbImage {
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let (x, y) = source(x as f32 + 0.5, y as f32 + 0.5);
        let pixel = picture.get_pixel_checked(x as u32, y as u32).filter(|_| x >= 0.0 && y >= 0.0);
        pixel.copied().unwrap_or(Rgb([0; 3]))
    })
}

/// A factor of 0 gives the `other` picture, 1 gives this one, and more moves away from the other.
fn blend(picture: &RgbImage, factor: f32, other: impl Fn(u32, u32) -> [f32; 3]) -> RgbImage {
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let (own, other) = (picture[(x, y)].0.map(f32::from), other(x, y));
        Rgb([0, 1, 2].map(|channel| {
            (other[channel] + factor * (own[channel] - other[channel])).round() as u8
        }))
    })
}

fn grey(&Rgb([red, green, blue]): &Rgb<u8>) -> f32 {
    (0.299 * f32::from(red) + 0.587 * f32::from(green) + 0.114 * f32::from(blue)).round()
}

/// A pixel counts five times as much as each of its neighbours. The border stays as it is.
fn smoothed(picture: &RgbImage, x: u32, y: u32) -> [f32; 3] {
    let own = picture[(x, y)].0.map(f32::from);
    if x == 0 || y == 0 || x + 1 == picture.width() || y + 1 == picture.height() {
        return own;
    }
    [0, 1, 2].map(|channel| {
        let around = (0..9).map(|place| picture[(x + place % 3 - 1, y + place / 3 - 1)][channel]);
        ((around.map(f32::from).sum::<f32>() + 4.0 * own[channel]) / 13.0).round()
    })
}

/// `table` turns a channel's histogram into the new value of each level.
fn map_levels(mut picture: RgbImage, table: impl Fn(&[usize; 256]) -> [u8; 256]) -> RgbImage {
    for channel in 0..3 {
        let mut counts = [0; 256];
        picture.pixels().for_each(|pixel| counts[usize::from(pixel[channel])] += 1);
        let table = table(&counts);
        picture.pixels_mut().for_each(|pixel| pixel[channel] = table[usize::from(pixel[channel])]);
    }
    picture
}

/// Makes the darkest level 0, and the brightest 255.
fn stretched(counts: &[usize; 256]) -> [u8; 256] {
    let darkest = counts.iter().position(|&count| count > 0).unwrap_or(0);
    let range = counts.iter().rposition(|&count| count > 0).unwrap_or(0) - darkest;
    let stretch = |level: usize| (255 * level.saturating_sub(darkest)).checked_div(range);
    std::array::from_fn(|level| stretch(level).unwrap_or(level).min(255) as u8)
}

/// Gives each level about as many pixels as any other.
fn equalized(counts: &[usize; 256]) -> [u8; 256] {
    let brightest = counts.iter().rfind(|&&count| count > 0).unwrap_or(&0);
    let per_level = (counts.iter().sum::<usize>() - brightest) / 255;
    let mut darker = per_level / 2;
    std::array::from_fn(|level| {
        let new = darker.checked_div(per_level).unwrap_or(level);
        darker += counts[level];
        new.min(255) as u8
    })
}
