use std::path::PathBuf;

use clap::Args;

use super::progress::Display;
use super::{Global, Output, chunks_of};
use crate::error::{Error, Result};
use crate::job::{Engine, Mode};
use crate::run;

#[derive(Args)]
#[command(after_help = "Example: segmill rollback specs/quotes.toml --interval 2026-03-01T10")]
pub struct Rollback {
    /// The job file
    job: PathBuf,
    /// The chunks. An upsert takes none, and undoes whole runs
    #[arg(long)]
    interval: Option<String>,
    /// The version, or in upsert the run, to go back to [default: the one before]
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Use this engine instead of the job's
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
}

impl Rollback {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_on(&self.job, self.engine)?;
        let named = match (job.mode, self.interval.as_deref()) {
            (Mode::Upsert, Some(_)) => {
                return Err(Error::usage(
                    "an upsert's keys move between chunks, so it rolls back whole runs: leave out --interval",
                ));
            }
            (Mode::Upsert, None) => Vec::new(),
            (_, interval) => chunks_of(&job, interval)?,
        };
        let display = Display::new();
        let report = run::rollback(&job, &named, self.to, global.options(), &|event| display.show(event)).await?;
        let mut output = Output::of_load(&report, display, "nothing to roll back")?;
        if job.mode != Mode::Upsert && output.error.is_none() {
            output.text += "held: only `ingest --interval` loads it again\n";
        }
        Ok(output)
    }
}
