//! `interpolate` and `grid_sample`.

use burn::backend::Dispatch;
use burn::backend::ops::{FloatTensorOps, ModuleOps};
use burn::tensor::TensorData;
use burn::tensor::ops::{
    GridSampleOptions, GridSamplePaddingMode, InterpolateMode, InterpolateOptions,
};

use super::{Call, Operation, tensor};
use crate::value::{Value, require};

const SIZES: &str = "input output_size align_corners scale_factors";
/// No picture or recording has a longer side.
const LONGEST_SIDE: usize = 1 << 26;

pub const OPERATIONS: &[Operation] = &[
    tensor("upsample_nearest1d upsample_nearest2d upsample_nearest3d", SIZES, |call| {
        resize(call, Filter::Nearest { shift: 0.0 })
    }),
    tensor(
        "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
        SIZES,
        |call| resize(call, Filter::Nearest { shift: 0.5 }),
    ),
    tensor("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", SIZES, |call| {
        resize(call, Filter::Linear)
    }),
    tensor("upsample_bicubic2d", SIZES, |call| resize(call, Filter::Cubic)),
    tensor("_upsample_bilinear2d_aa", SIZES, |call| {
        resize(call, Filter::Antialiased { is_cubic: false })
    }),
    tensor("_upsample_bicubic2d_aa", SIZES, |call| {
        resize(call, Filter::Antialiased { is_cubic: true })
    }),
    tensor(
        "grid_sampler grid_sampler_2d",
        "input grid interpolation_mode padding_mode align_corners",
        grid_sample,
    ),
    tensor("affine_grid_generator", "theta size align_corners", affine_grid),
];

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Nearest { shift: f32 },
    Linear,
    Cubic,
    Antialiased { is_cubic: bool },
}

#[derive(Clone, Copy)]
struct Axis {
    from: usize,
    to: usize,
    /// The input pixels for each output pixel. A scale factor sets it, even if the length is rounded.
    step: f64,
    aligns_corners: bool,
}

fn resize(call: &Call, filter: Filter) -> Value {
    let mut value = call.input();
    let aligns_corners = call.or("align_corners", false);
    let (sizes, factors) =
        (call.optional::<Vec<usize>>("output_size"), call.optional::<Vec<f64>>("scale_factors"));
    let axis = |(place, &from): (usize, &usize)| {
        let factor = factors.as_ref().map(|factors| factors[place]);
        let to = sizes
            .as_ref()
            .map_or((from as f64 * factor.unwrap_or(1.0)) as usize, |sizes| sizes[place]);
        require!((1..=LONGEST_SIDE).contains(&to), "it can't resize to a length of {to}");
        let step = match aligns_corners {
            true => (from - 1) as f64 / (to - 1).max(1) as f64,
            false => factor.map_or(from as f64 / to as f64, f64::recip),
        };
        Axis { from, to, step, aligns_corners }
    };
    let axes: Vec<_> = value.shape()[2..].iter().enumerate().map(axis).collect();
    let is_plain = |axis: &Axis| {
        axis.aligns_corners || (axis.step * axis.to as f64 - axis.from as f64).abs() < 1e-9
    };
    if let (Filter::Linear, [rows, columns]) = (filter, &axes[..])
        && axes.iter().all(is_plain)
    {
        let options =
            InterpolateOptions::new(InterpolateMode::Bilinear).with_align_corners(aligns_corners);
        return Value::new(Dispatch::interpolate(value.raw(), [rows.to, columns.to], options));
    }
    for (place, axis) in (2..).zip(axes) {
        value = match filter {
            Filter::Nearest { .. } if axis.to % axis.from == 0 && is_plain(&axis) => {
                value.repeat_each(place, axis.to / axis.from)
            }
            _ => combine(
                value,
                place,
                &(0..axis.to).map(|pixel| axis.taps(pixel, filter)).collect::<Vec<_>>(),
            ),
        };
    }
    value
}

/// Gives each output pixel the weighted sum of its taps.
fn combine(value: Value, axis: usize, taps: &[Vec<(i64, f64)>]) -> Value {
    let (device, count) = (value.device(), taps.iter().map(Vec::len).max().unwrap_or(0));
    let term = |number: usize| {
        let (places, weights): (Vec<_>, Vec<_>) =
            taps.iter().map(|own| own.get(number).copied().unwrap_or((own[0].0, 0.0))).unzip();
        let taken = value
            .clone()
            .select(axis, Value::from_data(TensorData::new(places, [taps.len()]), &device));
        if count == 1 {
            return taken;
        }
        taken
            * Value::from_data(TensorData::new(weights, [taps.len()]), &device)
                .along_axis(axis, value.rank())
    };
    (1..count).map(term).fold(term(0), |sum, term| sum + term)
}

impl Axis {
    /// The input pixels of one output pixel, with their weights.
    fn taps(self, pixel: usize, filter: Filter) -> Vec<(i64, f64)> {
        let last = self.from as i64 - 1;
        let centre = match self.aligns_corners {
            true => pixel as f64 * self.step,
            false => (pixel as f64 + 0.5) * self.step - 0.5,
        };
        let around = |reach: i64, weight: &dyn Fn(f64) -> f64| {
            let places = centre.floor() as i64 + 1 - reach..=centre.floor() as i64 + reach;
            places
                .map(|place| (place.clamp(0, last), weight((place as f64 - centre).abs())))
                .collect()
        };
        match filter {
            // PyTorch computes this in `f32`, which decides the pixels that lie on a border.
            Filter::Nearest { shift } => {
                vec![((((pixel as f32 + shift) * self.step as f32) as i64).min(last), 1.0)]
            }
            // It leaves an axis alone if the length stays, whatever the scale factor is.
            Filter::Linear if self.from == self.to => vec![(pixel as i64, 1.0)],
            Filter::Linear => around(1, &|distance| 1.0 - distance),
            Filter::Cubic => around(2, &|distance| cubic(distance, -0.75)),
            Filter::Antialiased { is_cubic } => self.antialiased_taps(pixel, is_cubic),
        }
    }

    /// The filter is stretched when the picture shrinks, and renormalized at the edges.
    fn antialiased_taps(self, pixel: usize, is_cubic: bool) -> Vec<(i64, f64)> {
        let (centre, stretch) = ((pixel as f64 + 0.5) * self.step, self.step.max(1.0));
        let reach = if is_cubic { 2.0 * stretch } else { stretch };
        let places = ((centre - reach + 0.5) as i64).max(0)
            ..((centre + reach + 0.5) as i64).min(self.from as i64);
        let weight = |place: i64| {
            let distance = ((place as f64 + 0.5 - centre) / stretch).abs();
            if is_cubic { cubic(distance, -0.5) } else { (1.0 - distance).max(0.0) }
        };
        let total: f64 = places.clone().map(weight).sum();
        places.map(|place| (place, weight(place) / total)).collect()
    }
}

/// Keys's cubic convolution kernel, with the parameter `a`.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance {
        ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
        ..2.0 => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a,
        _ => 0.0,
    }
}

fn grid_sample(call: &Call) -> Value {
    let input = call.input();
    let is_bilinear = call.get::<i64>("interpolation_mode") == 0 && input.rank() == 4;
    require!(is_bilinear, "Nilas samples only bilinearly, and in two dimensions");
    let padding = match call.get::<i64>("padding_mode") {
        0 => GridSamplePaddingMode::Zeros,
        1 => GridSamplePaddingMode::Border,
        _ => GridSamplePaddingMode::Reflection,
    };
    let options = GridSampleOptions::new(InterpolateMode::Bilinear).with_padding_mode(padding);
    let options = options.with_align_corners(call.get("align_corners"));
    Value::new(Dispatch::float_grid_sample_2d(input.raw(), call.tensor("grid").raw(), options))
}

fn affine_grid(call: &Call) -> Value {
    let (theta, size) = (call.tensor("theta"), call.get::<Vec<usize>>("size"));
    let (sides, rank) = (&size[2..], size.len());
    let column = |place| {
        let shape = [&[size[0]], &vec![1; sides.len()][..], &[sides.len()]].concat();
        theta.clone().narrow(2, place, 1).reshape(&shape)
    };
    // It is a sum and not a product of matrices, which would round the coordinates in half precision.
    let term = |(place, &len): (usize, &usize)| {
        let span = if call.get("align_corners") { (len - 1).max(1) } else { len };
        let coordinates = (Value::arange(len, call.device) * 2 - (len as i64 - 1)) / span as f64;
        coordinates.along_axis(sides.len() - place, rank) * column(place)
    };
    sides.iter().rev().enumerate().map(term).fold(column(sides.len()), |sum, term| sum + term)
}
