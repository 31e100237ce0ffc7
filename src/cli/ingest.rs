use std::path::PathBuf;

use clap::Args;

use super::progress::Display;
use super::{Global, Output, chunk_line, word};
use crate::error::{Error, Result};
use crate::job::Engine;
use crate::run::{self, Options};

#[derive(Args)]
pub struct Ingest {
    /// The job file
    job: PathBuf,
    /// START/END, START/PT3H, or one unit such as 2026-03-01T10
    #[arg(long)]
    interval: Option<String>,
    /// Print the SQL and the spec, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Publish even chunks that are unchanged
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
        let mut job = global.job(&self.job)?;
        job.engine = self.engine.unwrap_or(job.engine);
        let interval = self.interval.ok_or_else(|| Error::usage("say what to load, as in --interval 2026-03-01T10"))?;
        let chunks = job.calendar.chunks(&interval)?;
        let options =
            Options { memory: global.memory, now: global.now, force: self.force, allow_shrink: self.allow_shrink };
        if self.dry_run {
            let plan = run::dry_run(&job, &chunks, options).await?;
            return Output::new(format!("{};\n\n{:#}\n", plan.sql.join(";\n"), plan.spec), plan);
        }

        let display = Display::new();
        let report = run::ingest(&job, &chunks, options, &|event| display.show(event)).await?;
        let lines = report
            .chunks
            .iter()
            .map(|chunk| chunk_line(chunk.interval, &word(chunk.outcome), chunk.rows, chunk.version) + "\n");
        let mut output = Output::new(lines.collect(), &report)?;
        output.json["warnings"] = display.finish().into();
        Ok(Output { error: report.error(), ..output })
    }
}
