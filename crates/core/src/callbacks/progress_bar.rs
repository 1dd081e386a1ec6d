use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::ProgressStyle;

use crate::base::notice::notify;
use crate::{Callback, Context, Result, Stage, Stateful};

/// Off a terminal, a long epoch gets a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);
const BAR_INTERVAL: Duration = Duration::from_millis(100);

/// Shows rank 0's progress on standard error: a bar on a terminal, a line for each epoch, and
/// the metrics after a validation or test of its own.
#[derive(Debug, Default)]
pub struct ProgressBar {
    bar: Option<indicatif::ProgressBar>,
    on_terminal: Option<bool>,
    /// When the epoch began, and when progress was last shown.
    clock: Option<(Instant, Instant)>,
}

impl ProgressBar {
    /// The callback.
    pub fn new() -> Self {
        Self::default()
    }

    fn show(&mut self, context: &Context, title: impl Fn() -> String, done: usize) {
        if context.rank() > 0 {
            return;
        }
        let (_, shown) = self.clock.get_or_insert_with(|| (Instant::now(), Instant::now()));
        let on_terminal = *self.on_terminal.get_or_insert_with(|| std::io::stderr().is_terminal());
        let interval = if on_terminal { BAR_INTERVAL } else { LINE_INTERVAL };
        if shown.elapsed() < interval && (self.bar.is_some() || !on_terminal) {
            return;
        }
        *shown = Instant::now();
        let title = title();
        let count = context.batch_count();
        if !on_terminal {
            let count = count.map_or(String::new(), |count| format!("/{count}"));
            return print(context, &format!("{title}: batch {done}{count} {}", metrics(context)));
        }
        let bar = self.bar.get_or_insert_with(|| {
            let template = match count {
                Some(_) => "{prefix} {bar:20} {pos}/{len} [{elapsed}<{eta}] {wide_msg}",
                None => "{prefix} {pos} [{elapsed}] {wide_msg}",
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = indicatif::ProgressBar::new(count.unwrap_or(0) as u64);
            bar.with_style(style).with_prefix(title).with_position(done as u64)
        });
        bar.set_message(metrics(context));
        bar.set_position(done as u64);
    }

    fn evaluate(&mut self, context: &Context, title: &str) -> Result<()> {
        if context.batch_idx() == 0 {
            self.clear();
        }
        self.show(context, || title.to_owned(), context.batch_idx());
        Ok(())
    }

    fn clear(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

fn epoch_title(context: &Context) -> String {
    let last = context
        .planned_epochs()
        .map_or(String::new(), |epochs| format!("/{}", epochs.saturating_sub(1)));
    format!("Epoch {}{last}", context.progress().epoch)
}

fn metrics(context: &Context) -> String {
    let show = |(name, value): (&String, &f64)| match *value == 0.0
        || (1e-3..1e5).contains(&value.abs())
    {
        true => format!("{name}={value:.4}"),
        false => format!("{name}={value:.3e}"),
    };
    context.progress_bar_metrics().iter().map(show).collect::<Vec<_>>().join(" ")
}

fn print(context: &Context, line: &str) {
    if context.rank() == 0 {
        notify(line.trim_end());
    }
}

/// Nothing that it sets at an epoch's start needs to outlast a resume.
impl Stateful for ProgressBar {}

impl<T> Callback<T> for ProgressBar {
    fn stateful(&mut self) -> Option<(&'static str, &mut dyn Stateful)> {
        Some(("ProgressBar", self))
    }

    fn on_train_epoch_start(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.clock = Some((Instant::now(), Instant::now()));
        Ok(())
    }

    fn on_train_batch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.show(context, || epoch_title(context), context.batch_idx() + 1);
        Ok(())
    }

    fn on_validation_batch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.evaluate(
            context,
            if context.sanity_checking() { "Sanity check" } else { "Validation" },
        )
    }

    fn on_test_batch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.evaluate(context, "Test")
    }

    fn on_predict_batch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.evaluate(context, "Prediction")
    }

    fn on_validation_end(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        Ok(())
    }

    fn teardown(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        self.clock = None;
        if context.stage() != Stage::Fit {
            context
                .metrics()
                .iter()
                .for_each(|(name, value)| print(context, &format!("{name} = {value}")));
        }
        Ok(())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        let seconds = self.clock.map_or(0.0, |(start, _)| start.elapsed().as_secs_f64());
        let title = epoch_title(context);
        let step = context.progress().global_step;
        print(context, &format!("{title}: step {step}, {seconds:.1} s {}", metrics(context)));
        Ok(())
    }

    fn on_exception(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        Ok(())
    }
}
