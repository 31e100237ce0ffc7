//! Shows a run's progress on standard error: a bar on a terminal, and a line for each step elsewhere.

use std::sync::Mutex;
use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use crate::progress::Event;

const MANY_CHUNKS: usize = 4;

pub struct Display {
    bar: ProgressBar,
    warnings: Mutex<Vec<String>>,
}

impl Display {
    pub fn new() -> Self {
        let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        Self { bar, warnings: Mutex::default() }
    }

    pub fn show(&self, event: Event) {
        // A bar that has a length counts chunks, and not rows.
        let counts_chunks = self.bar.length().is_some();
        match event {
            Event::Chunks(done, all) if counts_chunks || all > MANY_CHUNKS => {
                self.bar.set_style(
                    ProgressStyle::with_template("{elapsed:>4} [{bar:40}] {pos}/{len} chunks{prefix}  {msg}")
                        .expect("the template is valid")
                        .progress_chars("=> "),
                );
                self.bar.set_length(all as u64);
                self.bar.set_position(done as u64);
                // The first batch is a small trial, whose time is mostly waiting.
                let elapsed = self.bar.elapsed();
                let left =
                    (MANY_CHUNKS < done && done < all).then(|| elapsed.mul_f64((all - done) as f64 / done as f64));
                let left = left.map(|left| format!(", about {} left", HumanDuration(left))).unwrap_or_default();
                if self.bar.is_hidden() {
                    eprintln!("{:7.2}s {done}/{all} chunks{left}", elapsed.as_secs_f64());
                }
                self.bar.set_prefix(left);
            }
            Event::Chunks(..) => {}
            Event::Rows(_) if counts_chunks => {}
            Event::Step(step) if self.bar.is_hidden() => eprintln!("{:7.2}s {step}", self.bar.elapsed().as_secs_f64()),
            Event::Step(step) if counts_chunks => self.bar.set_message(step.to_owned()),
            Event::Step(step) => {
                self.bar.set_style(style(step == "staging"));
                self.bar.set_message(step.to_owned());
            }
            Event::Task(id) => self.show(Event::Step(&format!("waiting for Druid's task {id}"))),
            Event::Rows(rows) => self.bar.inc(rows as u64),
            Event::Warning(warning) => {
                self.bar.suspend(|| eprintln!("warning: {warning}"));
                self.warnings.lock().expect("no holder panics").push(warning.to_owned());
            }
        }
    }

    /// Clears the bar, and gives the warnings that were shown.
    pub fn finish(self) -> Vec<String> {
        self.warnings.into_inner().expect("no holder panics")
    }
}

/// The number of rows is not known until they are read, so the bar sweeps rather than fills.
fn style(with_rate: bool) -> ProgressStyle {
    const SWEEP: [&str; 9] = ["==    ", " ==   ", "  ==  ", "   == ", "    ==", "   == ", "  ==  ", " ==   ", "======"];
    let rate = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        write!(out, "{}", indicatif::HumanCount(state.per_sec() as u64)).unwrap_or_default();
    };
    let template = format!(
        "[{{spinner}}] {{elapsed:>4}} {{msg}}  {{human_pos}} rows{}",
        if with_rate { "  {rate} rows/s" } else { "" }
    );
    ProgressStyle::with_template(&template).expect("the template is valid").tick_strings(&SWEEP).with_key("rate", rate)
}
