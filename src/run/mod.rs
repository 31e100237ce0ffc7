//! The order of steps in each command, and the rules for what is recorded.

mod decide;
mod dry_run;
mod ingest;
mod publish;
mod report;
mod staging;
mod status;

use chrono::{DateTime, Utc};

pub use dry_run::{DryRun, dry_run};
pub use ingest::ingest;
pub use report::{ChunkReport, Outcome, Report};
pub use status::{ChunkStatus, State, status};

use crate::error::{Error, Result};
use crate::job::Job;
use crate::progress::Progress;
use crate::store::{Store, Uploads};
use crate::target::Target;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub memory: usize,
    /// Stands in for the clock.
    pub now: Option<DateTime<Utc>>,
    /// Publish even what seems unchanged.
    pub force: bool,
    pub allow_shrink: bool,
}

/// What every step of one run works with.
struct Run<'a> {
    id: String,
    job: &'a Job,
    options: Options,
    progress: Progress<'a>,
    store: Store,
    uploads: Uploads,
    target: Target,
}

impl<'a> Run<'a> {
    /// Contacts nothing yet.
    async fn new(job: &'a Job, options: Options, progress: Progress<'a>) -> Result<Self> {
        let id = format!("{}-{:08x}", Utc::now().format("%Y%m%dT%H%M%SZ"), getrandom::u32().map_err(Error::bug)?);
        let store = Store::open(&job.store).await;
        let target = Target::new(job, &store, &id, options.memory).await?;
        Ok(Self { uploads: Uploads::new(&store, options.memory), id, job, options, progress, store, target })
    }

    fn now(&self) -> DateTime<Utc> {
        self.options.now.unwrap_or_else(Utc::now)
    }
}
