use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::ProgressStyle;

use crate::{Callback, Context, Result};

/// Off a terminal, a long epoch gets a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

/// Shows rank 0's progress on standard error: a bar on a terminal, and a line for each epoch.
#[derive(Debug, Default)]
pub struct ProgressBar {
    bar: Option<indicatif::ProgressBar>,
    /// When the epoch began, and when the last line was written.
    clock: Option<(Instant, Instant)>,
}

impl ProgressBar {
    /// The callback.
    pub fn new() -> Self {
        Self::default()
    }

    fn begin(&mut self, context: &Context, title: String) {
        self.clear();
        if context.rank() == 0 && std::io::stderr().is_terminal() {
            let (bar, template) = match context.batch_count() {
                Some(count) => (
                    indicatif::ProgressBar::new(count as u64),
                    "{prefix} {bar:20} {pos}/{len} [{elapsed}<{eta}] {wide_msg}",
                ),
                None => {
                    (indicatif::ProgressBar::no_length(), "{prefix} {pos} [{elapsed}] {wide_msg}")
                }
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            self.bar = Some(bar.with_style(style).with_prefix(title));
        }
    }

    fn advance(&mut self, context: &Context, title: &str) {
        let done = context.batch_index() + 1;
        if let Some(bar) = &self.bar {
            bar.set_message(metrics(context));
            bar.set_position(done as u64);
        } else if let Some((_, last_line)) =
            self.clock.as_mut().filter(|(_, last_line)| last_line.elapsed() > LINE_INTERVAL)
        {
            *last_line = Instant::now();
            let count = context.batch_count().map_or(String::new(), |count| format!("/{count}"));
            print(context, &format!("{title} batch {done}{count}"));
        }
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

fn print(context: &Context, news: &str) {
    if context.rank() == 0 {
        // A closed terminal is no reason to end a run.
        let _ =
            writeln!(std::io::stderr(), "{}: {news} {}", epoch_title(context), metrics(context));
    }
}

impl<T> Callback<T> for ProgressBar {
    fn on_train_epoch_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.clock = Some((Instant::now(), Instant::now()));
        self.begin(context, epoch_title(context));
        Ok(())
    }

    fn on_train_batch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.advance(context, "training");
        Ok(())
    }

    fn on_validation_start(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.begin(
            context,
            if context.sanity_checking() { "Sanity check" } else { "Validation" }.to_owned(),
        );
        Ok(())
    }

    fn on_validation_batch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.advance(context, "validation");
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        Ok(())
    }

    fn on_train_epoch_end(&mut self, context: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        let seconds = self.clock.map_or(0.0, |(start, _)| start.elapsed().as_secs_f64());
        print(context, &format!("step {}, {seconds:.1} s,", context.progress().global_step));
        Ok(())
    }

    fn on_exception(&mut self, _: &mut Context, _: &mut T) -> Result<()> {
        self.clear();
        Ok(())
    }
}
