//! Operations that move a value's elements.

use burn::backend::Dispatch;
use burn::backend::ops::{BoolTensorOps, FloatTensorOps, IntTensorOps};
use burn::tensor::{IndexingUpdateOp, Slice};

use super::{Kind, Value, broadcast_shapes, by_kind, checked_len, require};

impl Value {
    /// An axis as PyTorch names it, which counts from the end if it is negative.
    pub(crate) fn axis(&self, axis: i64) -> usize {
        Self::axis_among(axis, self.rank())
    }

    pub(crate) fn axis_among(axis: i64, rank: usize) -> usize {
        let count = rank.max(1) as i64;
        require!((-count..count).contains(&axis), "there is no axis {axis} among {rank}");
        axis.rem_euclid(count) as usize
    }

    /// Gives it another shape with the same number of elements, or raises an error.
    #[doc(hidden)]
    pub fn reshape(self, shape: &[usize]) -> Self {
        let own = &self.shape;
        require!(checked_len(shape) == self.len(), "{own:?} can't be reshaped to {shape:?}");
        let is_one_element = |shape: &[usize]| matches!(shape, [] | [1]);
        if own == shape || (is_one_element(own) && is_one_element(shape)) {
            return Self { shape: shape.to_vec(), ..self };
        }
        let kind = self.kind;
        Self::create(shape, kind, |shape| {
            by_kind!(kind, float_reshape, int_reshape, bool_reshape, (self.raw(), shape))
        })
    }

    pub(crate) fn flatten(self) -> Self {
        let len = self.len();
        self.reshape(&[len])
    }

    /// Adds leading axes of length 1.
    pub(crate) fn with_rank(self, rank: usize) -> Self {
        let shape = [&vec![1; rank.saturating_sub(self.rank())], self.shape()].concat();
        self.reshape(&shape)
    }

    /// Reshapes a row so that it lies along one of `rank` axes.
    pub(crate) fn along_axis(self, axis: usize, rank: usize) -> Self {
        let mut shape = vec![1; rank];
        shape[axis] = self.len();
        self.reshape(&shape)
    }

    pub(crate) fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape.clone();
        shape.insert(axis, 1);
        self.reshape(&shape)
    }

    /// Removes these axes, whose length is 1.
    pub(crate) fn squeeze(self, axes: &[usize]) -> Self {
        let kept = (0..self.rank()).filter(|axis| !axes.contains(axis));
        let shape: Vec<_> = kept.map(|axis| self.shape[axis]).collect();
        self.reshape(&shape)
    }

    pub(crate) fn expand(self, shape: &[usize]) -> Self {
        let own = &self.shape;
        require!(broadcast_shapes(own, shape) == shape, "{own:?} can't be expanded to {shape:?}");
        if self.len() == checked_len(shape) {
            return self.reshape(shape);
        }
        let (kind, rank) = (self.kind, shape.len());
        Self::create(shape, kind, |shape| {
            by_kind!(
                kind,
                float_expand,
                int_expand,
                bool_expand,
                (self.with_rank(rank).raw(), shape)
            )
        })
    }

    pub(crate) fn permute(self, axes: &[usize]) -> Self {
        let is_order =
            axes.len() == self.rank() && (0..axes.len()).all(|axis| axes.contains(&axis));
        require!(is_order, "{axes:?} isn't an order of the axes of {:?}", self.shape);
        if axes.is_sorted() {
            return self;
        }
        let shape: Vec<_> = axes.iter().map(|&axis| self.shape[axis]).collect();
        let kind = self.kind;
        Self::create(&shape, kind, |_| {
            by_kind!(kind, float_permute, int_permute, bool_permute, (self.raw(), axes))
        })
    }

    /// Undoes [`permute`](Self::permute).
    pub(crate) fn unpermute(self, axes: &[usize]) -> Self {
        let mut inverse: Vec<_> = (0..axes.len()).collect();
        inverse.sort_by_key(|&place| axes[place]);
        self.permute(&inverse)
    }

    pub(crate) fn transpose(self, a: usize, b: usize) -> Self {
        let mut axes: Vec<_> = (0..self.rank()).collect();
        axes.swap(a, b);
        self.permute(&axes)
    }

    pub(crate) fn narrow(self, axis: usize, start: usize, len: usize) -> Self {
        self.slice(axis, start, len, 1)
    }

    /// Takes `len` positions along an axis, `step` apart.
    pub(crate) fn slice(self, axis: usize, start: usize, len: usize, step: usize) -> Self {
        if (start, len) == (0, self.shape[axis]) && step == 1 {
            return self;
        }
        let (kind, slices) = (self.kind, self.slices(axis, start, len, step));
        Self::create(&self.shape_with(axis, len), kind, |_| {
            by_kind!(kind, float_slice, int_slice, bool_slice, (self.raw(), &slices))
        })
    }

    /// Replaces the positions that [`slice`](Self::slice) would take.
    pub(crate) fn assign_slice(self, axis: usize, start: usize, step: usize, part: Self) -> Self {
        let (kind, len) = (self.kind, part.shape[axis]);
        let (own, given) = (&self.shape, &part.shape);
        require!(*given == self.shape_with(axis, len), "{given:?} isn't a slice of {own:?}");
        if part.is_empty() {
            return self;
        }
        let (slices, part) = (self.slices(axis, start, len, step), part.cast(kind));
        if len == self.shape[axis] {
            return part;
        }
        self.map(|own| {
            by_kind!(
                kind,
                float_slice_assign,
                int_slice_assign,
                bool_slice_assign,
                (own, &slices, part.raw())
            )
        })
    }

    fn slices(&self, axis: usize, start: usize, len: usize, step: usize) -> Vec<Slice> {
        let end = start + len.checked_sub(1).map_or(0, |last| last * step + 1);
        let shape = &self.shape;
        require!(end <= shape[axis], "{start}..{end} is beyond axis {axis} of {shape:?}");
        let whole = |&len: &usize| Slice::new(0, Some(len as isize), 1);
        let mut slices: Vec<_> = shape.iter().map(whole).collect();
        slices[axis] = Slice::new(start as isize, Some(end as isize), step as isize);
        slices
    }

    /// Its shape, with another length for one axis.
    pub(crate) fn shape_with(&self, axis: usize, len: usize) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[axis] = len;
        shape
    }

    pub(crate) fn flip(self, axes: &[usize]) -> Self {
        let kind = self.kind;
        self.map(|own| by_kind!(kind, float_flip, int_flip, bool_flip, (own, axes)))
    }

    /// Joins values, which are promoted to one kind. Those with no elements are left out, since
    /// PyTorch lets their other lengths differ.
    pub(crate) fn cat(parts: Vec<Self>, axis: usize) -> Self {
        require!(!parts.is_empty(), "there is nothing to concatenate");
        let kind = parts.iter().fold(Kind::Bool, |kind, part| kind.max(part.kind));
        let (mut parts, mut empty): (Vec<_>, Vec<_>) =
            parts.into_iter().map(|part| part.cast(kind)).partition(|part| !part.is_empty());
        if parts.len() <= 1 {
            return parts.pop().unwrap_or_else(|| empty.remove(0));
        }
        let shape = parts[0].shape_with(axis, parts.iter().map(|part| part.shape[axis]).sum());
        for part in &parts {
            let (first, own) = (&parts[0].shape, &part.shape);
            require!(
                part.shape_with(axis, shape[axis]) == shape,
                "{first:?} and {own:?} can't be joined"
            );
        }
        let tensors = parts.into_iter().map(Self::raw).collect();
        Self::create(&shape, kind, |_| {
            by_kind!(kind, float_cat, int_cat, bool_cat, (tensors, axis))
        })
    }

    pub(crate) fn stack(parts: Vec<Self>, axis: usize) -> Self {
        Self::cat(parts.into_iter().map(|part| part.unsqueeze(axis)).collect(), axis)
    }

    /// Repeats each position along an axis. The compiler knows this spelling, as an upsampling and as
    /// the keys of grouped-query attention.
    pub(crate) fn repeat_each(self, axis: usize, times: usize) -> Self {
        let shape = self.shape_with(axis, self.shape[axis].saturating_mul(times));
        let own = self.unsqueeze(axis + 1);
        let expanded = own.shape_with(axis + 1, times);
        own.expand(&expanded).reshape(&shape)
    }

    /// Takes positions along an axis. The axes of `indices` take that axis's place.
    pub(crate) fn select(self, axis: usize, indices: Self) -> Self {
        let shape = [&self.shape[..axis], indices.shape(), &self.shape[axis + 1..]].concat();
        let (kind, flat) = (self.kind, self.shape_with(axis, indices.len()));
        // On a CPU, Burn's `bool_select` and `bool_gather` give tensors that claim to hold integers.
        let function =
            if kind == Kind::Float { Dispatch::float_select } else { Dispatch::int_select };
        let selected = Self::create(&flat, kind.max(Kind::Int), |_| {
            function(self.numeric().raw(), axis, indices.flatten().raw())
        });
        selected.cast(kind).reshape(&shape)
    }

    /// Updates the positions that [`select`](Self::select) would take. `values` is broadcast.
    pub(crate) fn update_selected(
        self,
        (axis, indices): (usize, Self),
        values: Self,
        update: IndexingUpdateOp,
    ) -> Self {
        if indices.is_empty() {
            return self;
        }
        let shape = [&self.shape[..axis], indices.shape(), &self.shape[axis + 1..]].concat();
        let (kind, own) = (self.kind, self.numeric());
        let flat = own.shape_with(axis, indices.len());
        let values = values.cast(own.kind).expand(&shape).reshape(&flat).raw();
        let function = match kind {
            Kind::Float => Dispatch::float_select_assign,
            _ => Dispatch::int_select_assign,
        };
        own.map(|own| function(own, axis, indices.flatten().raw(), values, update)).cast(kind)
    }

    /// `indices` has the same lengths as the value, apart from `axis`.
    pub(crate) fn gather(self, axis: usize, indices: Self) -> Self {
        let (kind, shape) = (self.kind, indices.shape.clone());
        let function =
            if kind == Kind::Float { Dispatch::float_gather } else { Dispatch::int_gather };
        Self::create(&shape, kind.max(Kind::Int), |_| {
            function(axis, self.numeric().raw(), indices.raw())
        })
        .cast(kind)
    }

    /// Updates the positions that [`gather`](Self::gather) would take.
    pub(crate) fn scatter(
        self,
        (axis, indices): (usize, Self),
        values: Self,
        update: IndexingUpdateOp,
    ) -> Self {
        let (kind, own) = (self.kind, self.numeric());
        let values = values.cast(own.kind).expand(indices.shape()).raw();
        let function =
            if kind == Kind::Float { Dispatch::float_scatter } else { Dispatch::int_scatter };
        own.map(|own| function(axis, own, indices.raw(), values, update)).cast(kind)
    }
}
