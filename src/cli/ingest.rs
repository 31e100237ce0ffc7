use std::path::PathBuf;

use clap::Args;

use super::progress::Display;
use super::{Global, Output, chunks_of};
use crate::error::Result;
use crate::job::{Engine, Mode};
use crate::run::{self, Options};

#[derive(Args)]
pub struct Ingest {
    /// The job file
    job: PathBuf,
    /// START/END, START/PT3H, or one unit such as 2026-03-01T10 [default in upsert: apply the changes]
    #[arg(long)]
    interval: Option<String>,
    /// Print the SQL and the spec, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Publish even chunks that are unchanged, and end the pause that follows an upsert's rollback
    #[arg(long)]
    force: bool,
    /// Allow a chunk to lose more than max_shrink of its rows, or all of them
    #[arg(long)]
    allow_shrink: bool,
    /// Use this engine instead of the job's
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
}

impl Ingest {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_on(&self.job, self.engine)?;
        let named = if job.mode != Mode::Replace && self.interval.is_none() {
            Vec::new()
        } else {
            chunks_of(&job, self.interval.as_deref())?
        };
        let options = Options { force: self.force, allow_shrink: self.allow_shrink, ..global.options() };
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

        let display = Display::new();
        let report = run::ingest(&job, &named, options, &|event| display.show(event)).await?;
        Output::of_load(&report, display, "no changes")
    }
}
