use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use itertools::Itertools;
use tokio::sync::Semaphore;

use super::progress::Display;
use super::{Allowances, Global, Output, chunk_line, word};
use crate::error::Result;
use crate::job::Engine;
use crate::progress::Event;
use crate::run::{self, Outcome, Pace};

#[derive(Args)]
#[command(after_help = "Example: segmill backfill specs/quotes.toml --interval 2026-03")]
pub struct Backfill {
    /// The job file
    job: PathBuf,
    /// Only these chunks [default: all of the schedule's]
    #[arg(long)]
    interval: Option<String>,
    /// The most chunks under way at once. Large chunks go in smaller batches anyway
    #[arg(long, default_value_t = Pace::CHUNKS, value_name = "CHUNKS")]
    parallel: NonZeroUsize,
    #[command(flatten)]
    allow: Allowances,
    /// Use this engine instead of the job's
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
}

impl Backfill {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let (job, display) = (global.job_on(&self.job, self.engine)?, Display::new());
        let named = self.interval.map(|interval| job.calendar.chunks(&interval)).transpose()?.unwrap_or_default();
        let pace = Pace { chunks: self.parallel, turns: &Semaphore::new(1) };
        let options = self.allow.options(global);
        let report = run::backfill(&job, &named, pace, options, &|event| display.show(event)).await?;

        let failed = report.chunks.iter().filter(|chunk| chunk.outcome == Outcome::Failed);
        let failed: String = failed.map(|chunk| chunk_line(chunk.interval, "failed", 0, None) + "\n").collect();
        let counts = report.chunks.iter().map(|chunk| word(chunk.outcome)).sorted().dedup_with_count();
        let counts = counts.map(|(count, outcome)| format!("{count} {outcome}")).join(", ");
        let rows = HumanCount(report.chunks.iter().map(|chunk| chunk.rows).sum());
        if report.error().is_none()
            && !report.chunks.is_empty()
            && report.chunks.iter().all(|chunk| chunk.outcome == Outcome::Empty)
        {
            display
                .show(Event::Warning("the source has no rows in that time; check the interval and the job's `time`"));
        }
        let output = Output::of_load(&report, display, "no complete chunk is missing, other than any that is held")?;
        Ok(if report.chunks.is_empty() {
            output
        } else {
            Output { text: format!("{failed}{counts}; {rows} rows\n"), ..output }
        })
    }
}
