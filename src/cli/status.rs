use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::{Global, Output, chunk_line, word};
use crate::error::Result;
use crate::run::{self, ChunkStatus};

#[derive(Args)]
pub struct Status {
    /// The job file
    job: PathBuf,
    /// Only these chunks [default: from the first to the last that was ever tried]
    #[arg(long)]
    interval: Option<String>,
}

impl Status {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job(&self.job)?;
        let chunks = self.interval.map(|interval| job.calendar.chunks(&interval)).transpose()?;
        let chunks = run::status(&job, chunks.as_deref()).await?;
        let text = match chunks.is_empty() {
            true => format!("nothing has been loaded into {} yet\n", job.datasource),
            false => chunks.iter().map(line).collect(),
        };
        Output::new(text, json!({"datasource": job.datasource, "chunks": chunks}))
    }
}

fn line(chunk: &ChunkStatus) -> String {
    let cause = chunk.error.as_ref().and_then(|error| error.lines().next()).map(|cause| format!("\n  {cause}"));
    chunk_line(chunk.interval, &word(chunk.state), chunk.rows, chunk.version) + &cause.unwrap_or_default() + "\n"
}
