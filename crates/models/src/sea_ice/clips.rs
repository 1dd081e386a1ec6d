use std::hash::Hash;

use burn::tensor::{DType, Device, Tensor};
use ndarray::{Array4, Axis};
use nilas_core::{Error, Result, Rng, ensure};
use nilas_data::{Dataset, into_data};
use xxhash_rust::xxh3::Xxh3;

use super::Series;

/// Windows of consecutive days, each `[channels, days, rows, columns]`. None spans a missing day.
#[derive(Clone, Debug)]
pub struct Clips {
    series: Series,
    days: usize,
    starts: Vec<usize>,
    has_masks: bool,
}

impl Series {
    /// The windows of `days` days that start `stride` days apart. Having none is an error.
    pub fn clips(&self, days: usize, stride: usize) -> Result<Clips> {
        ensure!(days > 0 && stride > 0, "clips need a length and a stride of at least 1 day");
        let starts = self
            .unbroken_runs()
            .flat_map(|run| (run.start..run.end.saturating_sub(days - 1)).step_by(stride));
        let starts: Vec<_> = starts.collect();
        let (Some(first), Some(last)) = (self.dates().first(), self.dates().last()) else {
            return Err(Error::invalid("there are no days to make clips of"));
        };
        ensure!(
            !starts.is_empty(),
            "a clip takes {days} {}s in a row, and from {first} to {last} there are at most {}{}",
            self.step.unit(),
            self.unbroken_runs().map(|run| run.len()).max().unwrap_or(0),
            if self.gaps().is_empty() { "" } else { "; interpolate fills short gaps" }
        );
        Ok(Clips { series: self.clone(), days, starts, has_masks: false })
    }
}

impl Clips {
    /// Whether a mask follows the channels, one for each: 1 where a cell is valid, and 0 elsewhere.
    pub fn with_masks(self, has_masks: bool) -> Self {
        Self { has_masks, ..self }
    }

    /// The days in each.
    pub fn days(&self) -> usize {
        self.days
    }

    /// The series that they are cut from.
    pub fn series(&self) -> &Series {
        &self.series
    }

    /// Each clip's first day, as an index into the series.
    pub fn starts(&self) -> &[usize] {
        &self.starts
    }

    /// One clip on a device, as a batch of one.
    pub fn tensor(&self, index: usize, device: &Device) -> Result<Tensor<5>> {
        Ok(Tensor::from_data(
            into_data(self.read(index)?.insert_axis(Axis(0))),
            (device, DType::F32),
        ))
    }

    fn read(&self, index: usize) -> Result<Array4<f32>> {
        let count = self.starts.len();
        ensure!(index < count, "there is no clip {index} among {count}");
        self.series.window(self.starts[index], self.days, self.has_masks)
    }
}

impl Series {
    /// `days` entries of [`dates`](Self::dates) from the `first`, as `[channels, days, rows, columns]`.
    /// See [`Clips::with_masks`].
    pub fn window(&self, first: usize, days: usize, has_masks: bool) -> Result<Array4<f32>> {
        const MAX_VALUES: usize = 1 << 31;
        let [rows, columns] = self.size;
        let count = self.dates().len();
        let dates = self.dates().get(first..first.saturating_add(days));
        let dates = dates.ok_or_else(|| {
            Error::invalid(format!(
                "there are no {days} days from day {first} in a series of {count}"
            ))
        })?;
        let dims = [self.channels() * (1 + usize::from(has_masks)), days, rows, columns];
        ensure!(
            dims.iter().product::<usize>() <= MAX_VALUES,
            "a clip of {dims:?} is above the limit of 2^31 values"
        );
        let mut clip = vec![0.0; dims.iter().product()];
        let (values, masks) = clip.split_at_mut(self.channels() * days * rows * columns);
        let mut masks = masks.chunks_mut(rows * columns);
        for (place, values) in values.chunks_mut(rows * columns).enumerate() {
            let date = dates[place % days];
            let channel = place / days;
            let Some(mask) = masks.next() else {
                self.read_values(date, channel, values)?;
                continue;
            };
            let plane = self.plane(date, channel)?;
            values.copy_from_slice(&plane.values);
            mask.iter_mut().zip(&plane.valid).for_each(|(mask, valid)| *mask = f32::from(*valid));
        }
        Array4::from_shape_vec(dims, clip).map_err(Error::failed)
    }
}

impl Dataset for Clips {
    type Sample = Array4<f32>;

    fn len(&self) -> usize {
        self.starts.len()
    }

    /// The dates, the grid, and the first and last day's sums. Where the files lie is no part of it.
    fn identity(&self) -> String {
        let dates = self.series.dates();
        let [rows, columns] = self.series.size();
        let [first, last] = [0, dates.len() - 1].map(|place| {
            let sum = self
                .series
                .day(place)
                .map(|day| day.values.iter().map(|&cell| f64::from(cell)).sum());
            format!("{} (sum {:.1})", dates[place], sum.unwrap_or(f64::NAN))
        });
        format!("clips of {} × {rows} × {columns} from {first} to {last}", self.days)
    }

    /// Of every day as the model sees it, so it reads them all once.
    fn checksum(&self) -> Result<Option<u64>> {
        let series = &self.series;
        let mut hash = Xxh3::new();
        (&self.starts, self.has_masks).hash(&mut hash);
        let mut values = vec![0.0; series.size[0] * series.size[1]];
        // Generated days depend on nothing but their dates and the size.
        for date in series.dates().iter().filter(|_| !series.sources.is_empty()) {
            hash.update(date.to_string().as_bytes());
            for channel in 0..series.channels() {
                series.read_values(*date, channel, &mut values)?;
                hash.update(bytemuck::cast_slice(&values));
            }
        }
        Ok(Some(hash.digest()))
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Array4<f32>> {
        self.read(index)
    }
}
