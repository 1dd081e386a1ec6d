//! Reads pictures between their pixels, for `grid_sample_2d` and for deformable convolutions.

use burn_ir::{GridSample2dOpIr, GridSamplePaddingModeIr as Padding, InterpolateModeIr as Mode};
use burn_std::DType::I32;

use super::term::{Composer, Term, fold};
use crate::graph::{Binary, Unary};

/// One pixel for each sample.
#[derive(Clone, Copy)]
pub(super) struct Pixel<'a> {
    /// Its number within the picture. One that is outside has the number of the nearest that is inside.
    pub place: Term<'a>,
    pub is_inside: Term<'a>,
}

impl<'a> Pixel<'a> {
    /// The coordinates are floats that have whole values.
    fn new(coordinates: [Term<'a>; 2], lens: [usize; 2]) -> Self {
        let [row, column] = [0, 1].map(|axis| {
            let at = coordinates[axis];
            // The CPU backend converts a NaN to 0 too.
            let at = at.unless(at.unary(Unary::IsNan), 0);
            (at.max(0).min(lens[axis] - 1).cast(I32), at.is_index_of(lens[axis]))
        });
        Self { place: row.0 * lens[1] + column.0, is_inside: row.1 & column.1 }
    }
}

/// The four pixels around each sample.
pub(super) struct Bilinear<'a> {
    /// They come row by row.
    pub pixels: [Pixel<'a>; 4],
    /// For each axis, the weights of the earlier pixel and of the later one.
    pub shares: [[Term<'a>; 2]; 2],
}

impl<'a> Bilinear<'a> {
    pub fn new(coordinates: [Term<'a>; 2], lens: [usize; 2]) -> Self {
        let [top, left] = coordinates.map(|at| at.call("floorf"));
        let corners = [[top, left], [top, left + 1], [top + 1, left], [top + 1, left + 1]];
        let fractions = [coordinates[0] - top, coordinates[1] - left];
        Self {
            pixels: corners.map(|corner| Pixel::new(corner, lens)),
            shares: fractions.map(|fraction| [-fraction + 1, fraction]),
        }
    }

    pub fn weight(&self, corner: usize) -> Term<'a> {
        self.shares[0][corner / 2] * self.shares[1][corner % 2]
    }

    /// The weighted sum of a value for each of the four pixels.
    pub fn mix(&self, values: [Term<'a>; 4]) -> Term<'a> {
        fold(Binary::Add, (0..4).map(|corner| values[corner] * self.weight(corner)))
    }
}

/// `None` for the modes that no backend of Burn's defines. Under autodiff, Burn spells this
/// operation with gathers, so it has no gradient of its own.
pub(super) fn grid_sample<'a>(composer: Composer<'a>, op: &GridSample2dOpIr) -> Option<Term<'a>> {
    let [batch, channels, height, width] = op.tensor.shape.dims();
    let (lens, options) = ([height, width], &op.options);
    let samples = op.grid.shape[1] * op.grid.shape[2];
    let picture = composer.value(&op.tensor).reshape(&[batch, channels, height * width]);
    let grid = composer.value(&op.grid).reshape(&[batch, samples, 2]).transpose();

    let centres = lens.map(|len| (len - 1) as f64 / 2.0);
    // The grid's -1 and 1 are this far from the centre.
    let radii = centres.map(|centre| if options.align_corners { centre } else { centre + 0.5 });
    let unpadded = [0, 1].map(|axis| grid.at(1, 1 - axis) * radii[axis] + centres[axis]);
    let [row_is_finite, column_is_finite] =
        unpadded.map(|at| at.unary(Unary::Abs).is_below(f64::INFINITY));
    let is_finite = row_is_finite & column_is_finite;
    let coordinates = [0, 1].map(|axis| {
        let (at, centre, radius) = (unpadded[axis], centres[axis], radii[axis]);
        match options.padding_mode {
            Padding::Zeros => at,
            Padding::Border => at.max(0).min(lens[axis] - 1).only_if(is_finite, centre),
            Padding::Reflection if radius == 0.0 => at,
            Padding::Reflection => {
                let phase = (at - (centre - radius)) % (4.0 * radius);
                let from_far_edge = (phase - 2.0 * radius).unary(Unary::Abs);
                (-from_far_edge + (centre + radius)).only_if(is_finite, at)
            }
        }
    });
    // A pixel outside has the place of the edge, which is what the other two modes want.
    let read = |pixel: Pixel<'a>| match options.padding_mode {
        Padding::Zeros => picture.gather(2, pixel.place).only_if(pixel.is_inside, 0),
        Padding::Border | Padding::Reflection => picture.gather(2, pixel.place),
    };
    let sampled = match options.mode {
        Mode::Nearest => read(Pixel::new(coordinates.map(|at| at.call("rintf")), lens)),
        Mode::Bilinear => {
            let bilinear = Bilinear::new(coordinates, lens);
            bilinear.mix(bilinear.pixels.map(read))
        }
        Mode::NearestExact | Mode::Bicubic | Mode::Lanczos3 => return None,
    };
    Some(sampled.reshape(&op.out.shape))
}
