use std::path::PathBuf;

use clap::Args;

use super::progress::Display;
use super::{Allowances, Global, Output};
use crate::error::Result;
use crate::run;

#[derive(Args)]
#[command(after_help = "Example: segmill publish specs/quotes.toml --interval 2026-03-01T10 --run nightly-7")]
pub struct Publish {
    /// The job file
    job: PathBuf,
    /// The chunks that were staged
    #[arg(long)]
    interval: String,
    /// The name that `stage` was given
    #[arg(long, value_name = "ID")]
    run: String,
    #[command(flatten)]
    allow: Allowances,
}

impl Publish {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let (job, display) = (global.job(&self.job)?.shard(1, 1)?, Display::new());
        let (named, options) = (job.calendar.chunks(&self.interval)?, self.allow.options(global));
        let report = run::publish_shards(&job, &named, &self.run, options, &|event| display.show(event)).await?;
        Output::of_load(&report, display, "nothing was staged")
    }
}
