//! Draws the operations that rearrange, pick or scatter values.

use burn::tensor::{DType, IndexingUpdateOp as Update, Slice};
use burn_ir::{BaseOperationIr as Base, NumericOperationIr as Numeric, *};

use super::drawing::{Drawing, Drawn, EPSILON, MOST_ELEMENTS, base, numeric};

impl Drawing {
    pub fn on_empty(&mut self, x: Drawn) {
        let id = self.id();
        let mut shape = x.shape();
        let dim = shape.iter().position(|&len| len == 0).unwrap_or(0);
        shape[dim] = 3;
        let other = self.input(&shape, x.dtype(), -3..4);
        self.push(
            base(x.dtype(), Base::Cat(CatOpIr::create(vec![x.ir(), other.ir()], dim, id))),
            x.bound.max(4.0),
            x.error,
        );
    }

    fn slices(&mut self, shape: &[usize], steps: &[isize]) -> Vec<Slice> {
        let slice = |&len: &usize| {
            let unit = if len % 8 == 0 { self.pick(&[1, 8]) } else { 1 };
            let start = self.rng.below(len / unit) * unit * self.rng.below(2);
            let end = len - self.rng.below((len - start) / unit) * unit * self.rng.below(2);
            Slice::new(start as isize, Some(end as isize), self.pick(steps))
        };
        shape.iter().map(slice).collect()
    }

    pub fn rearrange(&mut self, x: Drawn) {
        let id = self.id();
        let mut shape = x.shape();
        let axis = self.rng.below(shape.len());
        let may_grow = 3 * x.tensor.shape.num_elements() <= MOST_ELEMENTS;
        let mut other = x.clone();
        let operation = match self.rng.below(9) {
            0 | 1 => {
                let mut rest = x.tensor.shape.num_elements();
                let mut lens = Vec::new();
                for _ in 0..self.rng.below(4) {
                    lens.push(self.pick(&Vec::from_iter(
                        (1..=rest.min(32)).filter(|len| rest.is_multiple_of(*len)),
                    )));
                    rest /= lens[lens.len() - 1];
                }
                lens.insert(self.rng.below(lens.len() + 1), rest);
                Base::Reshape(ShapeOpIr::reshape(x.ir(), lens.into(), id))
            }
            2 => Base::Flip(FlipOpIr::create(x.ir(), vec![axis], id)),
            3 => Base::Slice(SliceOpIr::create(
                x.ir(),
                self.slices(&shape, &[1, 1, 1, 2, -1, -3]),
                id,
            )),
            4 if may_grow && shape[axis] == 1 => {
                shape[axis] = 3;
                Base::Expand(ShapeOpIr::expand(x.ir(), shape.into(), id))
            }
            4 if may_grow => Base::RepeatDim(RepeatDimOpIr::create(x.ir(), axis, 3, id)),
            5 if may_grow => {
                shape[axis] = self.pick(&[1, shape[axis]]);
                other = self.input(&shape, x.dtype(), -3..4);
                Base::Cat(CatOpIr::create(vec![other.ir(), x.ir(), x.ir()], axis, id))
            }
            6 => {
                let slices = self.slices(&shape, &[1, 1, 1, 2, -1, -3]);
                let lens: Vec<_> =
                    slices.iter().zip(&shape).map(|(slice, &len)| slice.output_size(len)).collect();
                other = self.input(&lens, x.dtype(), -3..4);
                Base::SliceAssign(SliceAssignOpIr::create(x.ir(), slices, other.ir(), id))
            }
            _ => {
                let mut axes: Vec<_> = (0..shape.len()).collect();
                self.rng.shuffle(&mut axes);
                Base::Permute(PermuteOpIr::create(x.ir(), axes, id))
            }
        };
        self.push(base(x.dtype(), operation), x.bound.max(other.bound), x.error);
    }

    /// Draws a padding, or windows that may overlap.
    pub fn widen(&mut self, x: Drawn) {
        let id = self.id();
        let (shape, dtype) = (x.shape(), x.dtype());
        if 9 * x.tensor.shape.num_elements() > MOST_ELEMENTS {
            return self.rearrange(x);
        }
        let axis = self.rng.below(shape.len());
        let operation = if dtype.is_bool() || (shape.len() < 4 && self.rng.below(2) == 0) {
            let [size, step] = [self.pick(&[1, 2, 3, 8]).min(shape[axis]), self.pick(&[1, 2, 3])];
            base(dtype, Base::Unfold(UnfoldOpIr::create(x.ir(), axis, size, step, id)))
        } else {
            let mut padding = vec![(0, 0); shape.len()];
            for axis in [axis, shape.len() - 1] {
                padding[axis] = [(); 2].map(|()| self.rng.below(shape[axis].min(9))).into();
            }
            let modes =
                [PadModeIr::Reflect, PadModeIr::Edge, PadModeIr::Constant(ScalarIr::Float(1.0))];
            numeric(dtype, Numeric::Pad(PadOpIr::create(x.ir(), padding, self.pick(&modes), id)))
        };
        self.push(operation, x.bound.max(1.0), x.error);
    }

    pub fn index(&mut self, x: Drawn) {
        let id = self.id();
        let (mut shape, dtype) = (x.shape(), x.dtype());
        let kind = self.rng.below(if dtype.is_bool() { 4 } else { 6 });
        let uses_tuples = kind >= 4;
        let axis = if uses_tuples { 0 } else { self.rng.below(shape.len()) };
        let count = self.pick(&[1, 1, 2, 7, 300]);
        let count = count.min((MOST_ELEMENTS * shape[axis] / x.tensor.shape.num_elements()).max(1));
        let indexed: Vec<_> = match uses_tuples {
            true => shape.splice(..=self.rng.below(shape.len()), [count]).collect(),
            false => shape.splice(axis..=axis, [count]).collect(),
        };
        let index_shape = match kind {
            0 | 1 => shape.clone(),
            2 | 3 => vec![count],
            _ => vec![count, indexed.len()],
        };
        let range = 0..indexed.into_iter().min().unwrap_or(1) as i64;
        let index_type = self.pick(&[DType::I32, DType::I32, DType::I64]);
        let indices = self.input(&index_shape, index_type, range).ir();
        if kind.is_multiple_of(2) {
            let operation = match kind {
                0 => Base::Gather(GatherOpIr::create(x.ir(), axis, indices, id)),
                2 => Base::Select(SelectOpIr::create(x.ir(), axis, indices, id)),
                _ => Base::GatherNd(GatherNdOpIr::create(x.ir(), indices, id)),
            };
            self.push(base(dtype, operation), x.bound, x.error);
            return;
        }

        let updates =
            [Update::Add, Update::Add, Update::Assign, Update::Mul, Update::Min, Update::Max];
        let update = if dtype.is_bool() { Update::Add } else { self.pick(&updates) };
        let values =
            self.input(&shape, dtype, if update == Update::Mul { -1..2 } else { -3..4 }).ir();
        let operation = match kind {
            1 => Base::Scatter(ScatterOpIr::create(x.ir(), axis, indices, values, update, id)),
            3 => Base::SelectAssign(SelectAssignOpIr::create(
                x.ir(),
                axis,
                indices,
                values,
                update,
                id,
            )),
            _ => Base::ScatterNd(ScatterNdOpIr::create(x.ir(), indices, values, update, id)),
        };
        let terms = if update == Update::Add { count as f64 } else { 1.0 };
        let bound = x.bound + 4.0 * terms;
        let error = if x.error > 0.0 { x.error + EPSILON * terms * bound } else { 0.0 };
        self.push(base(dtype, operation), bound, error);
    }
}
