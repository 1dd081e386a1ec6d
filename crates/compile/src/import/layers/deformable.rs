//! A deformable convolution, as the product of its filter and a matrix of samples. That matrix has a row
//! for each output pixel, and a column for each tap and channel.

use burn_ir::{DeformConv2dBackwardOpIr, DeformConv2dOpIr, DeformableConv2dOptionsIr, TensorIr};
use burn_std::DType::{F32, I32};

use super::convolution::{add_bias, bias_gradient};
use super::sampling::Bilinear;
use super::term::{Composer, Term};

const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// The samples have four axes: the batch, each tap of each output pixel, the groups that have offsets of
/// their own, and a group's channels.
struct Samples<'a> {
    bilinear: Bilinear<'a>,
    /// The values of the four pixels around each sample.
    corners: [Term<'a>; 4],
    mask: Option<Term<'a>>,
    /// The filter's height times its width.
    taps: usize,
    weight_groups: usize,
}

impl<'a> Samples<'a> {
    fn new(
        composer: Composer<'a>,
        [x, offset, filter]: [&TensorIr; 3],
        mask: &Option<TensorIr>,
        options: &DeformableConv2dOptionsIr,
    ) -> Self {
        let [batch, channels, height, width] = x.shape.dims();
        let [_, _, rows, columns] = offset.shape.dims();
        let [_, _, tap_rows, tap_columns] = filter.shape.dims();
        let (groups, taps) = (options.offset_groups, tap_rows * tap_columns);
        let lens = [height, width];
        // Each of the `parts` comes with these axes: the batch, two for the pixel, two for the tap, the group.
        let split = |tensor: &TensorIr, parts: usize| {
            let shape = [batch, groups, tap_rows, tap_columns, parts, rows, columns];
            composer.value(tensor).reshape(&shape).permute(&[0, 5, 6, 2, 3, 1, 4])
        };
        let flat = [batch, rows * columns * taps, groups, 1];
        let coordinates = [0, 1].map(|axis| {
            let pixels = composer.count(offset.shape[axis + 2], [axis + 1, 7], I32);
            let taps = composer.count(filter.shape[axis + 2], [axis + 3, 7], I32);
            let regular = pixels * options.stride[axis] + taps * options.dilation[axis];
            let at = (regular - options.padding[axis]).cast(F32) + split(offset, 2).at(6, axis);
            // An infinite offset gives 0, as any other that leaves the picture does.
            at.reshape(&flat).max(-1.0).min(lens[axis])
        });
        let mut bilinear = Bilinear::new(coordinates, lens);
        // A sample at exactly -1 has no gradient, although it touches the picture.
        let is_near = coordinates[0].is_above(-1.0) & coordinates[1].is_above(-1.0);
        bilinear.pixels.iter_mut().for_each(|pixel| pixel.is_inside = pixel.is_inside & is_near);

        let picture = composer.value(x).permute(&CHANNELS_LAST);
        let picture = picture.reshape(&[batch, height * width, groups, channels / groups]);
        let corners =
            bilinear.pixels.map(|pixel| picture.gather(1, pixel.place).only_if(pixel.is_inside, 0));
        let mask = mask.as_ref().map(|mask| split(mask, 1).reshape(&flat));
        Self { bilinear, corners, mask, taps, weight_groups: options.weight_groups }
    }

    fn masked(&self, x: Term<'a>) -> Term<'a> {
        self.mask.map_or(x, |mask| x * mask)
    }

    /// The shape of one matrix for each of the filter's groups. A lone matrix has no batch axis, because
    /// only then do the passes align it.
    fn matrices(&self, rows: usize, columns: usize) -> Vec<usize> {
        [self.weight_groups, rows, columns][usize::from(self.weight_groups == 1)..].to_vec()
    }

    /// The number of output pixels, the taps, the filter's groups, and the channels in one of those.
    fn by_weight_group(&self) -> [usize; 4] {
        let shape = self.corners[0].shape();
        let channels = shape[2] * shape[3] / self.weight_groups;
        [shape[0] * shape[1] / self.taps, self.taps, self.weight_groups, channels]
    }

    fn matrix(&self) -> Term<'a> {
        let shape @ [pixels, taps, _, channels] = self.by_weight_group();
        let samples = self.masked(self.bilinear.mix(self.corners)).reshape(&shape);
        samples.permute(&[2, 0, 1, 3]).reshape(&self.matrices(pixels, taps * channels))
    }

    /// The filter with a row for each output channel, and the same columns as the samples.
    fn filter_matrix(&self, filter: Term<'a>) -> Term<'a> {
        let outputs = filter.shape()[0] / self.weight_groups;
        let columns = filter.len() / filter.shape()[0];
        filter.permute(&CHANNELS_LAST).reshape(&self.matrices(outputs, columns))
    }
}

pub(super) fn convolve<'a>(composer: Composer<'a>, op: &DeformConv2dOpIr) -> Term<'a> {
    let samples = Samples::new(composer, [&op.x, &op.offset, &op.weight], &op.mask, &op.options);
    let filter = samples.filter_matrix(composer.value(&op.weight));
    let [pixels, _, groups, _] = samples.by_weight_group();
    let product = samples.matrix().matmul(filter.transpose(), op.out.dtype);
    let by_pixel = product.reshape(&[groups, pixels, op.out.shape[1] / groups]).permute(&[1, 0, 2]);
    let result = by_pixel.reshape(&CHANNELS_LAST.map(|axis| op.out.shape[axis]));
    add_bias(result.permute(&CHANNELS_FIRST), &op.bias, op.out.dtype)
}

/// The gradients of the input, the offsets and the filter, and of the mask and the bias if there are any.
pub(super) fn gradients<'a>(
    composer: Composer<'a>,
    op: &DeformConv2dBackwardOpIr,
) -> Vec<Term<'a>> {
    // Autocast gives the products' type to an operation's first result.
    let dtype = op.input_grad.dtype;
    let samples = Samples::new(composer, [&op.x, &op.offset, &op.weight], &op.mask, &op.options);
    let [pixels, taps, groups, channels] = samples.by_weight_group();
    let outputs = op.weight.shape[0] / groups;
    let gradient = composer.value(&op.out_grad);
    let of_product = gradient.permute(&CHANNELS_LAST).reshape(&[pixels, groups, outputs]);
    let of_product = of_product.permute(&[1, 0, 2]).reshape(&samples.matrices(pixels, outputs));

    let of_filter = of_product.transpose().matmul(samples.matrix(), dtype);
    let of_filter = of_filter.reshape(&CHANNELS_LAST.map(|axis| op.weight.shape[axis]));

    let of_matrix = of_product.matmul(samples.filter_matrix(composer.value(&op.weight)), dtype);
    let of_samples = of_matrix.reshape(&[groups, pixels, taps, channels]).permute(&[1, 2, 0, 3]);
    let of_samples = of_samples.reshape(&samples.corners[0].shape());

    // The channels are summed first, so one pass over them serves both offsets and the mask.
    let dots @ [a, b, c, d] = samples.corners.map(|corner| (corner * of_samples).sum(&[3]));
    let [[top, bottom], [left, right]] = samples.bilinear.shares;
    let [down, across] = [left * (c - a) + right * (d - b), top * (b - a) + bottom * (d - c)];
    let is_first = composer.count(2, [3, 4], I32).equals(0);
    let of_offsets = samples.masked(down.only_if(is_first, across));
    let unsplit = |x: Term<'a>, like: &TensorIr| {
        let [batch, _, offset_groups, parts] = x.shape()[..] else { unreachable!("it has 4 axes") };
        let x = x.reshape(&[batch, pixels / batch, taps, offset_groups, parts]);
        x.permute(&[0, 3, 2, 4, 1]).reshape(&like.shape)
    };

    let mut results = vec![
        input_gradient(&samples, of_samples, &op.x),
        unsplit(of_offsets, &op.offset),
        of_filter.permute(&CHANNELS_FIRST),
    ];
    results.extend(op.mask.as_ref().map(|mask| unsplit(samples.bilinear.mix(dots), mask)));
    results.extend(op.bias.as_ref().map(|_| bias_gradient(gradient)));
    results
}

/// Any sample may read any pixel, so this gradient has to scatter.
fn input_gradient<'a>(samples: &Samples<'a>, of_samples: Term<'a>, x: &TensorIr) -> Term<'a> {
    let composer = of_samples.composer;
    let [batch, channels, height, width] = x.shape.dims();
    let groups = of_samples.shape()[2];
    let row_len = channels / groups;
    let first_places = composer.count(batch, [0, 4], I32) * (height * width);
    let mut table = composer.constant(0.0, &[batch * height * width * groups, row_len], F32);
    for (corner, pixel) in samples.bilinear.pixels.iter().enumerate() {
        let numbers = (first_places + pixel.place) * groups + composer.count(groups, [2, 4], I32);
        let weight = samples.masked(samples.bilinear.weight(corner));
        let addends = (of_samples * weight).only_if(pixel.is_inside, 0);
        table = table.add_rows(numbers, addends.reshape(&[numbers.len(), row_len]));
    }
    table.reshape(&[batch, height, width, channels]).permute(&CHANNELS_FIRST)
}
