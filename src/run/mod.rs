//! The order of steps in each command, and the rules for what is recorded.

mod adopt;
mod batches;
mod changes;
mod check;
mod compare;
mod decide;
mod delete;
mod draft;
mod dry_run;
mod due;
mod duties;
mod evolve;
mod explore;
mod feed;
mod gc;
mod grid;
mod history;
mod ingest;
mod overshadow;
mod publish;
mod record;
mod replace;
mod report;
mod rollback;
mod session;
mod shards;
mod staging;
mod status;
mod upsert;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;

use chrono::{DateTime, Utc};

pub use adopt::adopt;
pub use batches::Pace;
pub use check::{Check, check};
pub use compare::{Finding, Verification, diff, verify};
pub use delete::{Losses, delete, losses};
pub use draft::{Wish, draft};
pub use dry_run::{DryRun, dry_run};
pub use due::{backfill, due_chunks, load_due};
pub use duties::sync_superset;
pub use explore::{Candidates, Trial, try_clusters};
pub use gc::{Collected, gc};
pub use grid::{Cell, Grid};
pub use history::{Past, history};
pub use ingest::ingest;
pub use report::{ChunkReport, Outcome, Report, word};
pub use rollback::rollback;
pub use shards::{publish_shards, stage_shard};
pub use status::{ChunkStatus, State, Status, status};

use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::{Event, Ledger};
use crate::progress::{self, Progress};
use crate::shape::Mapping;
use crate::store::{Store, Uploads};
use crate::target::Target;
use crate::transform::Stored;
use crate::version::{Feed, Staged};
use report::Stopwatch;

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub memory: usize,
    /// Stands in for the clock.
    pub now: Option<DateTime<Utc>>,
    /// Publish even what seems unchanged, and end a pause.
    pub force: bool,
    pub allow_shrink: bool,
    pub allow_schema_change: bool,
}

impl Options {
    pub fn now(self) -> DateTime<Utc> {
        self.now.unwrap_or_else(Utc::now)
    }
}

/// What every step of one run works with.
struct Run<'a> {
    id: String,
    job: &'a Job,
    /// The chunks of `--interval`, in order.
    named: Vec<Interval>,
    /// The changes of an upsert that has no source.
    supplied: &'a [Stored],
    options: Options,
    /// No row that it reads is older than this.
    began: DateTime<Utc>,
    progress: Progress<'a>,
    watch: Mutex<Stopwatch>,
    has_begun_publishing: AtomicBool,
    store: Store,
    uploads: Uploads,
    target: Target<'a>,
}

/// New versions, and what goes with them.
struct Prepared {
    staged: Vec<Staged>,
    feed: Option<Feed>,
    /// The rows that the mapping must have first.
    clustered: Option<Mapping>,
}

impl<'a> Run<'a> {
    /// Contacts nothing yet.
    async fn new(job: &'a Job, named: &[Interval], options: Options, progress: Progress<'a>) -> Result<Self> {
        let id = format!("{}-{:08x}", Utc::now().format("%Y%m%dT%H%M%SZ"), getrandom::u32().map_err(Error::bug)?);
        let store = Store::open(&job.store).await;
        Ok(Self {
            target: Target::new(job, &store, &id, options.memory).await?,
            uploads: Uploads::new(&store, options.memory),
            named: named.to_vec(),
            supplied: &[],
            began: options.now(),
            watch: Mutex::default(),
            has_begun_publishing: false.into(),
            id,
            job,
            options,
            progress,
            store,
        })
    }

    async fn open_ledger(&self) -> Result<Ledger> {
        Ledger::open(&self.store, &self.job.home()).await
    }

    /// The files staged so far are kept from here on, since the record may name them even if this fails.
    async fn append(&self, ledger: &mut Ledger, event: Event) -> Result<()> {
        self.uploads.keep();
        ledger.append(&self.id, self.began, event).await
    }

    fn step(&self, name: &'static str) {
        (self.progress)(progress::Event::Step(name));
        self.watch.lock().expect("no holder panics").step(Some(name));
    }

    fn warn(&self, message: &str) {
        (self.progress)(progress::Event::Warning(message));
    }
}
