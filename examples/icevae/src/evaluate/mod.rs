//! `icevae evaluate`: how well a model reconstructs data, beside climatology.

mod climatology;
mod report;
mod scores;

use std::path::{Path, PathBuf};

use clap::Args;
use climatology::Climatology;
use ndarray::{Array2, Zip, s};
use nilas_models::{DataOptions, Date, IceVae, Series};
use nilas_trainer::Accelerator;
use nilas_trainer::core::{Result, ensure, files};
pub use scores::extent;
use scores::{Errors, Scores};

use crate::coding::reconstruct_days;
use crate::data::{DateRange, check_channels, open_for_model};
use crate::figure::{Row, short, unscaled};
use crate::print;
use crate::settings::Size;

/// For a model that doesn't say what it was trained on.
const USUAL_DAYS: usize = 9;

#[derive(Args)]
#[command(rename_all = "snake_case")]
pub struct Flags {
    /// A model folder, saved by Nilas or by diffusers.
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    /// Any data that train takes. Without dates, the days that the model wasn't trained on are judged.
    #[arg(long, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// The folder for the results; by default, evaluation/ beside the model's.
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Each cell's area: psn25area_v3.dat, or a grid in km². By default, it comes from the projection.
    #[arg(long, value_name = "FILE")]
    cell_areas: Option<PathBuf>,
    /// The size to average the data down to; by default, as in training.
    #[arg(long, value_name = "448*304")]
    size: Option<Size>,
    /// The days in a clip; by default, as in training.
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    days: Option<u16>,
    /// auto, cpu or cuda.
    #[arg(long, default_value = "auto")]
    accelerator: Accelerator,
    #[command(flatten)]
    dates: DateRange,
    #[command(flatten)]
    options: DataOptions,
}

struct Evaluation {
    series: Series,
    /// The concentration, or else the first channel.
    channel: usize,
    /// What a reader should know of the method.
    notes: Vec<String>,
    /// Whether areas are in km², and not in cells.
    has_areas: bool,
    /// Of the model, and of climatology.
    daily: Vec<[Scores; 2]>,
    of_variables: Vec<Errors>,
    /// The days of the most ice, of the least, and of the largest error, each with that measure.
    notable: [Option<(f64, Row)>; 3],
    /// Each cell's sum of absolute errors, and its valid days.
    of_cells: Array2<(f32, u32)>,
}

pub fn evaluate(flags: &Flags) -> Result<()> {
    let model = IceVae::load(&flags.model, &flags.accelerator.device()?)?;
    let (all, card) = open_for_model(&flags.model, &flags.data, &flags.options, flags.size)?;
    let channels = all.channels();
    check_channels(&model, &all)?;
    let is_unseen = |date: Date| {
        card.as_ref()
            .is_none_or(|card| !(card.trained_on()[0]..=card.trained_on()[1]).contains(&date))
    };
    let series = match flags.dates.is_open() && all.dates().iter().copied().any(is_unseen) {
        true => all.only(is_unseen),
        false => flags.dates.select(&all)?,
    };
    let out = flags
        .out
        .clone()
        .unwrap_or_else(|| flags.model.parent().unwrap_or(&flags.model).join("evaluation"));
    let channel = series.concentration().unwrap_or(0);
    let areas = series.cell_areas(flags.cell_areas.as_deref())?;
    files::check_writable(&out)?;

    let days =
        flags.days.map(usize::from).or(card.as_ref().map(|card| card.days())).unwrap_or(USUAL_DAYS);
    let climatology = Climatology::new(&all, &series, channel)?;
    let mut notes = vec![
        format!(
            "Each day is reconstructed once, in a clip of up to {days} days, from the mean of its latent. Errors are over valid cells, which leaves land out."
        ),
        climatology.describe(),
    ];
    let seen = series.dates().iter().filter(|date| !is_unseen(**date)).count();
    let unit = series.step().unit();
    if seen > 0 {
        caution(
            &mut notes,
            format!(
                "{seen} of these {unit}s lie in the model's training period, which flatters it."
            ),
        );
    }
    let filled = series.dates().iter().filter(|date| series.is_interpolated(**date)).count();
    if filled > 0 {
        caution(
            &mut notes,
            format!("{filled} of these {unit}s are interpolated, and not observed."),
        );
    }
    notes.extend(flags.data.is_empty().then(|| "The data is synthetic.".into()));
    notes.extend((!series.has_real_dates()).then(|| "The data has no dates, so its days are counted from 0001-01-01 and the months mean nothing; give --first_date.".into()));
    notes.extend(series.concentration().map(|_| {
        let measured = describe_areas(flags.cell_areas.as_deref(), areas.is_some());
        format!("Extent and ice-edge error are at 15%, {measured}.")
    }));
    notes.extend(
        series
            .concentration()
            .map(|_| "Extents count the pole hole as ice, where the files flag it.".into()),
    );
    let of_variables = vec![Errors::default(); channels];
    let of_cells = Array2::default(series.size());
    let mut evaluation = Evaluation {
        series,
        channel,
        notes,
        has_areas: areas.is_some(),
        daily: Vec::new(),
        of_variables,
        notable: [None, None, None],
        of_cells,
    };
    evaluation.judge(
        &model,
        days,
        &climatology,
        &areas.unwrap_or_else(|| Array2::ones(all.size())),
    )?;
    let compared = evaluation.days_with_climatology();
    let uncompared = evaluation.daily.len() - compared.len();
    if uncompared > 0 {
        caution(
            &mut evaluation.notes,
            format!(
                "{uncompared} of these {unit}s have no climatology, since the data has no other year of them. Its scores leave them out."
            ),
        );
    }
    report::write(&evaluation, &out)?;

    let errors = |days: &[[Scores; 2]]| {
        Scores::total(days).map(|scores| [scores.errors.mae(), scores.errors.rmse()].map(short))
    };
    let dates = evaluation.series.dates();
    print(format!("{} days, from {} to {}", dates.len(), dates[0], dates[dates.len() - 1]));
    if uncompared > 0 {
        let [[mae, rmse], _] = errors(&evaluation.daily);
        print(format!("MAE {mae} and RMSE {rmse}"));
    }
    if !compared.is_empty() {
        let [[mae, rmse], [usual_mae, usual_rmse]] = errors(&compared);
        let which = match uncompared {
            0 => String::new(),
            _ => format!("On the {} with a climatology: ", compared.len()),
        };
        print(format!(
            "{which}MAE {mae} and RMSE {rmse}, against climatology's {usual_mae} and {usual_rmse}"
        ));
    }
    print(format!("The report is {}.", out.join("report.html").display()));
    Ok(())
}

/// Adds a note that changes how the scores should be read, and shows it on the terminal too.
pub fn caution(notes: &mut Vec<String>, note: String) {
    tracing::warn!("{note}");
    notes.push(note);
}

/// How areas are measured, as the end of a sentence.
pub fn describe_areas(file: Option<&Path>, has_areas: bool) -> String {
    match (file, has_areas) {
        (Some(path), _) => {
            format!("with the cell areas of {}", path.file_name().unwrap_or_default().display())
        }
        (None, true) => {
            "with the cell areas of the data's projection, or of NSIDC's grid of its size".into()
        }
        (None, false) => "and count cells; --cell_areas gives them in km²".into(),
    }
}

impl Evaluation {
    fn days_with_climatology(&self) -> Vec<[Scores; 2]> {
        self.daily.iter().copied().filter(|[_, usual]| usual.is_known()).collect()
    }

    fn judge(
        &mut self,
        model: &IceVae,
        days: usize,
        climatology: &Climatology,
        areas: &Array2<f32>,
    ) -> Result<()> {
        let series = self.series.clone();
        for clip in series.unbroken_runs().flat_map(|run| {
            run.clone().step_by(days).map(move |first| first..run.end.min(first + days))
        }) {
            let recon = reconstruct_days(model, &series, clip.clone())?;
            ensure!(
                recon.iter().all(|value| value.is_finite()),
                "the model gives NaN or infinity for {}",
                series.dates()[clip.start]
            );
            for (offset, index) in clip.enumerate() {
                let day = series.day(index)?;
                let date = series.dates()[index];
                for (channel, variable) in series.variables().iter().enumerate() {
                    let [truth, recon] = [
                        day.values.slice(s![channel, .., ..]),
                        recon.slice(s![channel, offset, .., ..]),
                    ]
                    .map(|values| unscaled(variable, values, day.valid.slice(s![channel, .., ..])));
                    self.of_variables[channel] += Errors::of(&truth, &recon);
                    if channel == self.channel {
                        let hole = extent(&series.pole_hole(index)?.mapv(f32::from), areas);
                        let score = |guess: &Array2<f32>| Scores::of(&truth, guess, areas, hole);
                        let usual = climatology.of(date)?.as_ref().map_or(Scores::UNKNOWN, score);
                        self.daily.push([score(&recon), usual]);
                        self.note(date, truth, recon);
                    }
                }
            }
        }
        Ok(())
    }

    /// Keeps what the maps need of the day that was just scored.
    fn note(&mut self, date: Date, truth: Array2<f32>, recon: Array2<f32>) {
        Zip::from(&mut self.of_cells).and(&truth).and(&recon).for_each(
            |(sum, days), truth, recon| {
                if !truth.is_nan() {
                    *sum += (recon - truth).abs();
                    *days += 1;
                }
            },
        );
        let Some([Scores { errors, true_extent, .. }, _]) = self.daily.last() else { return };
        let is_ice = self.series.concentration().is_some();
        let measures = [
            ("the most ice", *true_extent),
            ("the least ice", -true_extent),
            ("the largest error", errors.mae()),
        ];
        for (best, (title, measure)) in
            self.notable.iter_mut().zip(measures).skip(if is_ice { 0 } else { 2 })
        {
            if errors.mae().is_finite() && best.as_ref().is_none_or(|(most, _)| measure > *most) {
                let caption = format!("{date}, the day of {title}: MAE {}", short(errors.mae()));
                *best = Some((measure, Row::comparison(caption, truth.clone(), recon.clone())));
            }
        }
    }
}
