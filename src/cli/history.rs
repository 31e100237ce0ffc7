use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use serde_json::json;

use super::{Global, Output, chunks_of, table};
use crate::error::Result;
use crate::job::Mode;
use crate::run::{self, Past};

#[derive(Args)]
#[command(after_help = "Example: segmill history specs/quotes.toml --interval 2026-03-01T10")]
pub struct History {
    /// The job file
    job: PathBuf,
    /// The chunks [default in upsert: the runs that can be rolled back]
    #[arg(long)]
    interval: Option<String>,
}

impl History {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job(&self.job)?;
        let named = match (self.interval, job.mode) {
            (Some(interval), _) => job.calendar.chunks_around(&interval)?,
            (None, Mode::Upsert) => Vec::new(),
            (None, _) => chunks_of(&job, None)?,
        };
        let versions = run::history(&job, &named).await?;
        let row = |past: &Past| {
            vec![
                past.interval.brief(),
                format!("{}{}", if past.is_current { "current " } else { "" }, past.version),
                HumanCount(past.rows).to_string(),
                past.at.format("%Y-%m-%d %H:%M:%SZ").to_string(),
                past.digest[..8].to_owned(),
                past.cause.clone(),
                past.run.map(|run| run.to_string()).unwrap_or_default(),
            ]
        };
        let header = [
            "chunk",
            "version",
            "rows",
            "read at",
            "digest",
            "made by",
            if job.mode == Mode::Upsert { "run" } else { "" },
        ];
        let text = if versions.is_empty() {
            if named.is_empty() { "no run can be rolled back\n" } else { "no version is kept\n" }.to_owned()
        } else {
            table(&header, versions.iter().map(row))
        };
        Output::new(text, json!({"versions": versions}))
    }
}
