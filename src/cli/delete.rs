use std::io::IsTerminal;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use indicatif::HumanCount;

use super::progress::Display;
use super::{Global, Output};
use crate::error::{Error, Result};
use crate::job::Engine;
use crate::run::{self, Losses};

#[derive(Args)]
#[command(after_help = "Example: segmill delete specs/quotes.toml --interval 2026-03-01T10")]
pub struct Delete {
    /// The job file
    job: PathBuf,
    /// The chunks to empty
    #[arg(long)]
    interval: String,
    /// Also destroy their segments and staged files, so that no rollback can bring them back
    #[arg(long)]
    kill: bool,
    /// Do not ask before a kill
    #[arg(long, requires = "kill")]
    yes: bool,
    /// Use this engine instead of the job's
    #[arg(long, ignore_case = true)]
    engine: Option<Engine>,
}

impl Delete {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_on(&self.job, self.engine)?;
        let named = job.calendar.chunks(&self.interval)?;
        if self.kill {
            let Losses { rows, doomed, staged_files, staged_bytes } =
                run::losses(&job, &named, global.options()).await?;
            let segments = job.druid().map(|_| {
                format!("{} segments ({}) and any unused ones, and ", doomed.segments, ByteSize(doomed.segment_bytes))
            });
            eprintln!(
                "This destroys {} rows in {} chunks of {}: {}{staged_files} staged files ({}).",
                HumanCount(rows),
                named.len(),
                job.datasource,
                segments.unwrap_or_default(),
                ByteSize(staged_bytes)
            );
            if !self.yes && !is_confirmed(&job.datasource) {
                return Err(Error::usage("nothing was deleted: confirm it at a terminal, or pass --yes"));
            }
        }
        let display = Display::new();
        let report = run::delete(&job, &named, self.kill, global.options(), &|event| display.show(event)).await?;
        Output::of_load(&report, display, "nothing to delete")
    }
}

fn is_confirmed(datasource: &str) -> bool {
    if !std::io::stdin().is_terminal() {
        return false;
    }
    eprint!("Type the datasource's name to go on: ");
    std::io::stdin().lines().next().is_some_and(|line| line.is_ok_and(|line| line.trim() == datasource))
}
