//! The order of steps in each command, and the rules for what is recorded.

mod adopt;
mod changes;
mod decide;
mod dry_run;
mod duties;
mod explore;
mod feed;
mod ingest;
mod publish;
mod replace;
mod report;
mod staging;
mod status;
mod upsert;

use chrono::{DateTime, Utc};

pub use adopt::adopt;
pub use dry_run::{DryRun, dry_run};
pub use explore::{Candidates, Trial, try_clusters};
pub use ingest::ingest;
pub use report::{ChunkReport, Outcome, Report};
pub use status::{ChunkStatus, State, status};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::Ledger;
use crate::progress::Progress;
use crate::shape::Summary;
use crate::store::{Store, Uploads};
use crate::target::Target;
use crate::transform::Stored;
use crate::version::{Feed, Staged};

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
    /// The chunks of `--interval`, in order.
    named: &'a [Interval],
    /// The changes of an upsert that has no source.
    supplied: &'a [Stored],
    options: Options,
    progress: Progress<'a>,
    store: Store,
    uploads: Uploads,
    target: Target,
}

/// New versions, and what goes with them.
struct Prepared {
    staged: Vec<Staged>,
    feed: Option<Feed>,
    /// The rows that the mapping must have first.
    clustered: Option<(Vec<Stored>, Summary)>,
}

impl<'a> Run<'a> {
    /// Contacts nothing yet.
    async fn new(job: &'a Job, named: &'a [Interval], options: Options, progress: Progress<'a>) -> Result<Self> {
        let id = format!("{}-{:08x}", Utc::now().format("%Y%m%dT%H%M%SZ"), getrandom::u32().map_err(Error::bug)?);
        let store = Store::open(&job.store).await;
        let target = Target::new(job, &store, &id, options.memory).await?;
        Ok(Self {
            uploads: Uploads::new(&store, options.memory),
            id,
            job,
            named,
            supplied: &[],
            options,
            progress,
            store,
            target,
        })
    }

    /// A replacement claims its chunks. Anything else depends on the whole datasource.
    async fn open_ledger(&self) -> Result<Ledger> {
        let claim = Interval::span(self.named.iter().copied()).filter(|_| self.job.mode == Mode::Replace);
        Ledger::open(&self.store, &self.job.datasource, claim.unwrap_or(Interval::ALL)).await
    }

    fn now(&self) -> DateTime<Utc> {
        self.options.now.unwrap_or_else(Utc::now)
    }
}
