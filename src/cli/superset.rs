use std::path::PathBuf;

use clap::Subcommand;

use super::{Global, Output};
use crate::error::Result;
use crate::run;

#[derive(Subcommand)]
pub enum Superset {
    /// Create or update the job's dataset, and make its cached charts fresh
    #[command(after_help = "Example: segmill superset sync specs/quotes.toml")]
    Sync {
        /// The job file
        job: PathBuf,
    },
}

impl Superset {
    pub(super) async fn run(self, global: &Global) -> Result<Output> {
        let Self::Sync { job } = self;
        let synced = run::sync_superset(&global.job_to_read(&job)?, global.options()).await?;
        let changes: String = synced.changes.iter().map(|change| format!("{change}\n")).collect();
        let summary = if synced.datasets == 0 {
            "nothing is loaded yet, so there is no dataset"
        } else {
            "the dataset is in step, and its charts are fresh"
        };
        Output::new(format!("{changes}{summary}\n"), synced)
    }
}
