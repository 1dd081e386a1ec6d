//! `reconstruction.png`: truth, reconstruction and error, as maps.

use burn::module::Module;
use ndarray::s;
use nilas_models::{Clips, IceVae, IceVaeTask};
use nilas_trainer::core::{Callback, Context, Image, Result, files};
use nilas_trainer::precision::autocast;

use crate::coding::reconstruct_days;
use crate::figure::{self, Row, Scale, unscaled};

const DATES: usize = 3;

/// After each epoch, draws these clips for the loggers and as `reconstruction.png`.
pub struct Maps(pub Clips);

impl Callback<IceVaeTask> for Maps {
    fn on_train_epoch_end(&mut self, context: &mut Context, task: &mut IceVaeTask) -> Result<()> {
        let draws = context.rank() == 0;
        let model = context.with_whole_weights(task, |task| draws.then(|| task.model.valid()))?;
        if let Some(model) = model {
            let image = autocast(context.compute_dtype(), || draw(&model, &self.0))?;
            files::write(&context.log_dir().join("reconstruction.png"), image.png())?;
            context.log_image("reconstruction", image);
        }
        Ok(())
    }
}

/// The concentration, or else the first channel, on the middle day of a few clips.
fn draw(model: &IceVae, clips: &Clips) -> Result<Image> {
    let series = clips.series();
    let count = clips.starts().len();
    let middle = clips.days() / 2;
    let channel = series.concentration().unwrap_or(0);
    let shown = DATES.min(count);
    let variable = &series.variables()[channel];
    let row = |row: usize| {
        let first = clips.starts()[row * count / shown + count / shown / 2];
        let recon = reconstruct_days(model, series, first..first + clips.days())?;
        let day = series.day(first + middle)?;
        let [truth, recon] =
            [day.values.slice(s![channel, .., ..]), recon.slice(s![channel, middle, .., ..])]
                .map(|values| unscaled(variable, values, day.valid.slice(s![channel, .., ..])));
        Ok(Row::comparison(series.dates()[first + middle].to_string(), truth, recon))
    };
    figure::draw(&Scale::comparison(variable), &(0..shown).map(row).collect::<Result<Vec<_>>>()?)
}
