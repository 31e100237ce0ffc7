use std::path::PathBuf;

use clap::Args;
use tokio::sync::Semaphore;

use super::progress::Display;
use super::{Allowances, Global, Output, chunks_of};
use crate::error::Result;
use crate::job::{Engine, Mode};
use crate::run::{self, Options, Pace, Report};

const NOTHING_DUE: &str = "nothing is due";

#[derive(Args)]
#[command(after_help = "Example: segmill ingest specs/quotes.toml --interval 2026-03-01T10")]
pub struct Ingest {
    /// The job file
    job: PathBuf,
    /// START/END, START/PT3H, or one unit such as 2026-03-01T10 [default: what is due, the changes, or the whole snapshot]
    #[arg(long)]
    interval: Option<String>,
    /// Print the SQL and the spec, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Publish even chunks that are unchanged, and end the pause that follows an upsert's rollback
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    allow: Allowances,
    /// Use this engine instead of the job's
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
}

impl Ingest {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_on(&self.job, self.engine)?;
        let options = Options { force: self.force, ..self.allow.options(global) };
        let display = Display::new();
        let schedule =
            job.schedule.as_ref().filter(|schedule| self.interval.is_none() && schedule.timetable().is_some());
        let named = match (self.interval.as_deref(), schedule) {
            (None, Some(schedule)) if self.dry_run => run::due_chunks(&job, schedule, options).await?,
            (None, Some(schedule)) => {
                let pace = Pace { chunks: Pace::CHUNKS, turns: &Semaphore::new(1) };
                let report = run::load_due(&job, schedule, pace, options, &|event| display.show(event)).await?;
                return Output::of_load(&report, display, NOTHING_DUE);
            }
            (None, _) if job.mode != Mode::Replace => Vec::new(),
            (interval, _) => chunks_of(&job, interval).map_err(|error| {
                if interval.is_none() { error.note("Or give the job a [schedule].") } else { error }
            })?,
        };
        if schedule.is_some() && named.is_empty() {
            return Output::of_load(&Report::default(), display, NOTHING_DUE);
        }
        if self.dry_run {
            let plan = run::dry_run(&job, &named, options).await?;
            let reads: String = plan
                .sql
                .iter()
                .map(|sql| format!("{sql};\n"))
                .chain(plan.files.iter().map(|file| format!("{file}\n")))
                .collect();
            return Output::new(format!("{reads}\n{:#}\n", plan.spec), plan);
        }

        let report = run::ingest(&job, &named, options, &|event| display.show(event)).await?;
        Output::of_load(&report, display, "no changes")
    }
}
