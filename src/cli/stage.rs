use std::path::PathBuf;

use clap::Args;
use indicatif::HumanCount;
use serde_json::json;

use super::progress::Display;
use super::{Global, Output};
use crate::error::Result;
use crate::run;

#[derive(Args)]
#[command(after_help = "Example: segmill stage specs/quotes.toml --interval 2026-03-01T10 --run nightly-7 --shard 2/4")]
pub struct Stage {
    /// The job file
    job: PathBuf,
    /// The chunks to read
    #[arg(long)]
    interval: String,
    /// Any name that all the shards and their `publish` share
    #[arg(long, value_name = "ID")]
    run: String,
    /// Read the Kth of N shares of the rows
    #[arg(long, value_name = "K/N", default_value = "1/1", value_parser = shard)]
    shard: (u32, u32),
}

impl Stage {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let (job, display) = (global.job(&self.job)?.shard(self.shard.0, self.shard.1)?, Display::new());
        let named = job.calendar.chunks(&self.interval)?;
        let shard = run::stage_shard(&job, &named, &self.run, global.options(), &|event| display.show(event)).await?;
        let staged = shard.chunks.iter().map(|(staged, _)| staged);
        let text = staged
            .clone()
            .map(|staged| format!("{}  staged {} rows\n", staged.chunk.brief(), HumanCount(staged.rows())));
        let chunks: Vec<_> = staged
            .map(|staged| json!({"interval": staged.chunk, "outcome": "staged", "rows": staged.rows()}))
            .collect();
        Output::new(text.collect(), json!({"chunks": chunks, "warnings": display.finish()}))
    }
}

fn shard(text: &str) -> Result<(u32, u32), &'static str> {
    text.split_once('/')
        .and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()))
        .ok_or("write it as 2/4")
}
