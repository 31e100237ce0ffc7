use std::path::PathBuf;

use clap::Args;

use super::progress::Display;
use super::{Global, Output};
use crate::error::Result;
use crate::run;

#[derive(Args)]
#[command(after_help = "Example: segmill adopt specs/people.toml")]
pub struct Adopt {
    /// The job file
    job: PathBuf,
}

impl Adopt {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let job = global.job_to_read(&self.job)?;
        let display = Display::new();
        let report = run::adopt(&job, global.options(), &|event| display.show(event)).await?;
        Output::of_load(&report, display, "there are no rows that the ledger does not know")
    }
}
