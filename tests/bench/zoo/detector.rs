//! A detector like FCOS: a feature pyramid, shared heads, a focal loss and a generalized IoU loss.
//! Each picture's boxes and their classes are made from its first pixels.

use burn::nn::conv::Conv2d;
use burn::nn::interpolate::Interpolate2dConfig;
use burn::nn::{GroupNorm, GroupNormConfig};
use burn::prelude::*;
use burn::tensor::activation::{log_sigmoid, relu, sigmoid};
use nilas_trainer::prelude::*;

use super::layers::conv;
use super::resnet::ConvNorm;
use super::task::{Pictures, task};

const CLASSES: usize = 80;
const BOXES: usize = 20;

#[derive(Module, Debug)]
pub struct Detector {
    stages: Vec<[ConvNorm; 2]>,
    laterals: Vec<Conv2d>,
    tower: [(Conv2d, GroupNorm); 2],
    classes: Conv2d,
    distances: Conv2d,
}

/// The centres of a level's cells as `[1, cells, 2]`, on a picture whose side is 1.
fn centres(side: usize, device: &Device) -> Tensor<3> {
    let cells = Tensor::<1, Int>::arange(0..(side * side) as i64, device);
    let both = Tensor::stack::<2>(vec![cells.clone() % side as i64, cells / side as i64], 1);
    ((both.float() + 0.5) / side as f32).unsqueeze()
}

/// The area of boxes that are given by the distances from a point to their four sides.
fn area(distances: Tensor<3>) -> Tensor<3> {
    let sides = distances.clone().narrow(2, 0, 2) + distances.narrow(2, 2, 2);
    sides.clone().narrow(2, 0, 1) * sides.narrow(2, 1, 1)
}

/// For each point, the distances to the sides of the smallest box around it, that box's class, and
/// whether there is one.
fn assign(picture: Tensor<4>, points: Tensor<3>) -> (Tensor<3>, Tensor<3, Int>, Tensor<3>) {
    let numbers = picture.slice(s![.., 0, 0..BOXES, 0..5]).squeeze_dim::<3>(1);
    let numbers = sigmoid(numbers).unsqueeze_dim::<4>(1);
    let [middles, halves] =
        [numbers.clone().narrow(3, 0, 2), numbers.clone().narrow(3, 2, 2) * 0.2];
    let offsets = points.unsqueeze_dim::<4>(2) - middles;
    let distances =
        Tensor::cat(vec![halves.clone() + offsets.clone(), halves.clone() - offsets], 3);
    let [batch, count, ..] = distances.dims();
    let is_outside = distances.clone().min_dim(3).lower_equal_elem(0.0);
    let areas = (halves.clone().narrow(3, 0, 1) * halves.narrow(3, 1, 1)).expand(is_outside.dims());
    let (least, chosen) = areas.mask_fill(is_outside, 9.0).min_dim_with_indices(2);
    let targets = distances.gather(2, chosen.clone().expand([batch, count, 1, 4]));
    let classes = (numbers.narrow(3, 4, 1) * (CLASSES - 1) as f32).int();
    let classes = classes.expand([batch, count, BOXES, 1]).gather(2, chosen);
    let is_positive = least.lower_elem(9.0).float();
    (targets.squeeze_dim(2).clamp_min(1e-3), classes.squeeze_dim(2), is_positive.squeeze_dim(2))
}

impl Detector {
    pub fn new(width: usize, device: &Device) -> Self {
        let widths = [3, width / 2, width, 2 * width, 4 * width, 8 * width];
        let stage = |pair: &[usize]| {
            let layers = [conv([pair[0], pair[1]], 3, 2), conv([pair[1]; 2], 3, 1)];
            layers.map(|layer| ConvNorm::new(layer, device))
        };
        let inner = 4 * width;
        let layer = |()| {
            (conv([inner; 2], 3, 1).init(device), GroupNormConfig::new(32, inner).init(device))
        };
        Self {
            stages: widths.windows(2).map(stage).collect(),
            laterals: widths[3..]
                .iter()
                .map(|&from| conv([from, inner], 1, 1).init(device))
                .collect(),
            tower: [(); 2].map(layer),
            classes: conv([inner, CLASSES], 3, 1).init(device),
            distances: conv([inner, 4], 3, 1).init(device),
        }
    }

    /// The class logits, the distances and the centre of each cell of each level.
    fn predict(&self, mut x: Tensor<4>) -> [Tensor<3>; 3] {
        let mut features = Vec::new();
        for [first, second] in &self.stages {
            x = relu(second.forward(relu(first.forward(x))));
            features.push(x.clone());
        }
        let double = Interpolate2dConfig::new().with_scale_factor(Some([2.0; 2])).init();
        let mut levels = [(); 3].map(|()| Vec::new());
        let mut above: Option<Tensor<4>> = None;
        for (lateral, x) in self.laterals.iter().zip(features.split_off(2)).rev() {
            let mut x = lateral.forward(x);
            if let Some(above) = above {
                x = x + double.forward(above);
            }
            above = Some(x.clone());
            for (conv, norm) in &self.tower {
                x = relu(norm.forward(conv.forward(x)));
            }
            let by_cell = |head: &Conv2d| head.forward(x.clone()).flatten::<3>(2, 3).transpose();
            levels[0].push(by_cell(&self.classes));
            levels[1].push(by_cell(&self.distances).exp() * 0.1);
            levels[2].push(centres(x.dims()[3], &x.device()));
        }
        levels.map(|parts| Tensor::cat(parts, 1))
    }

    fn loss(&self, (picture, _): Pictures) -> Tensor<1> {
        let [logits, distances, points] = self.predict(picture.clone());
        let (targets, classes, is_positive) = assign(picture, points);

        let all_classes = Tensor::<1, Int>::arange(0..CLASSES as i64, &logits.device());
        let is_class = all_classes.unsqueeze::<3>().expand(logits.dims());
        let truth = is_class.equal(classes.expand(logits.dims())).float() * is_positive.clone();
        let margins = logits * (truth.clone() * 2.0 - 1.0);
        let focal =
            sigmoid(-margins.clone()).square() * log_sigmoid(margins) * (truth * 0.5 - 0.75);

        let overlap = area(distances.clone().min_pair(targets.clone()));
        let hull = area(distances.clone().max_pair(targets.clone()));
        let union = area(distances) + area(targets) - overlap.clone();
        let misses: Tensor<3> = 2.0 - overlap / union.clone() - union / hull;
        (focal.sum() + (misses * is_positive.clone()).sum()) / is_positive.sum().clamp_min(1.0)
    }
}
task!(Detector, Pictures);
