use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;

use super::{Global, Output};
use crate::error::Result;
use crate::run::{self, Collected};

#[derive(Args)]
#[command(after_help = "Example: segmill gc specs/quotes.toml")]
pub struct Gc {
    /// The job file
    job: PathBuf,
}

impl Gc {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let collected @ Collected { versions, files, bytes, uploads } =
            run::gc(&global.job_to_read(&self.job)?, global.options(), &|_| {}).await?;
        let text = format!(
            "expired {versions} versions, deleted {files} files ({}), aborted {uploads} uploads\n",
            ByteSize(bytes)
        );
        Output::new(text, collected)
    }
}
