use burn::tensor::{DType, Device, Tensor};
use ndarray::{Array4, Axis};
use nilas_core::{Error, Result, Rng, ensure};
use nilas_data::{Dataset, into_data};

use super::Series;

/// Windows of consecutive days, each `[channels, days, rows, columns]`. None spans a missing day.
#[derive(Clone, Debug)]
pub struct Clips {
    series: Series,
    days: usize,
    starts: Vec<usize>,
}

impl Series {
    /// The windows of `days` days that start `stride` days apart. Having none is an error.
    pub fn clips(&self, days: usize, stride: usize) -> Result<Clips> {
        ensure!(days > 0 && stride > 0, "clips need a length and a stride of at least 1 day");
        let starts = self
            .unbroken_runs()
            .flat_map(|run| (run.start..run.end.saturating_sub(days - 1)).step_by(stride));
        let starts: Vec<_> = starts.collect();
        let (Some(first), Some(last)) = (self.dates.first(), self.dates.last()) else {
            return Err(Error::invalid("there are no days to make clips of"));
        };
        ensure!(
            !starts.is_empty(),
            "a clip takes {days} days in a row, and from {first} to {last} there are at most {}",
            self.unbroken_runs().map(|run| run.len()).max().unwrap_or(0)
        );
        Ok(Clips { series: self.clone(), days, starts })
    }
}

impl Clips {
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
        let [rows, columns] = self.series.size();
        let mut clip = Array4::zeros([self.series.channels(), self.days, rows, columns]);
        for (offset, mut day) in clip.axis_iter_mut(Axis(1)).enumerate() {
            day.assign(&self.series.day(self.starts[index] + offset)?.values);
        }
        Ok(clip)
    }
}

impl Dataset for Clips {
    type Sample = Array4<f32>;

    fn len(&self) -> usize {
        self.starts.len()
    }

    /// The dates, the grid, and the first and last day's sums. Where the files lie is no part of it.
    fn identity(&self) -> String {
        let (dates, [rows, columns]) = (self.series.dates(), self.series.size());
        let [first, last] = [0, dates.len() - 1].map(|place| {
            let sum = self
                .series
                .day(place)
                .map(|day| day.values.iter().map(|&cell| f64::from(cell)).sum());
            format!("{} (sum {:.1})", dates[place], sum.unwrap_or(f64::NAN))
        });
        format!("clips of {} × {rows} × {columns} from {first} to {last}", self.days)
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Array4<f32>> {
        self.read(index)
    }
}
