use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::progress::Display;
use super::{Global, Output, chunk_line, word};
use crate::error::{Error, Result};
use crate::run::{self, Finding, Verification};

#[derive(Args)]
#[command(after_help = "Example: segmill verify specs/quotes.toml --interval 2026-03-01 --source")]
pub struct Verify {
    /// The job file
    job: PathBuf,
    /// Only these chunks [default: all that the ledger knows]
    #[arg(long)]
    interval: Option<String>,
    /// Also read the source, and compare every row
    #[arg(long)]
    source: bool,
}

impl Verify {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let (job, display) = (global.job_to_read(&self.job)?, Display::new());
        let named = self.interval.map(|interval| job.calendar.chunks(&interval)).transpose()?.unwrap_or_default();
        let chunks = run::verify(&job, &named, self.source, global.options(), &|event| display.show(event)).await?;
        let line = |chunk: &Verification| {
            let differences: String = chunk.differences.iter().map(|difference| format!("  {difference}\n")).collect();
            chunk_line(chunk.interval, &word(chunk.outcome), chunk.rows, chunk.version) + "\n" + &differences
        };
        let text = if chunks.is_empty() {
            "nothing has been loaded yet\n".to_owned()
        } else {
            chunks.iter().map(line).collect()
        };
        let differing: Vec<&Verification> = chunks.iter().filter(|chunk| chunk.outcome == Finding::Differs).collect();
        let error = differing.first().map(|first| {
            Error::data(format!("{} of {} chunks differ", differing.len(), chunks.len())).note(format!(
                "To reload the first: segmill ingest {} --interval {}",
                self.job.display(),
                first.interval.brief()
            ))
        });
        Ok(Output { error, ..Output::new(text, json!({"chunks": chunks}))? })
    }
}
