//! Publishes staged versions to Druid, and proves that it serves them.

mod direct;
mod export;
mod indexer;
mod repair;
mod survey;
mod verify;

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::Value;

pub use repair::Doomed;
pub use verify::Verdict;

use super::{Journal, Survey};
use crate::druid::{Druid, Rules, Segment, TaskState, noop_task};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{DruidConfig, Engine, Job};
use crate::part::Part;
use crate::store::Store;
use crate::version::Staged;
use direct::Direct;
use indexer::Indexer;

pub struct Datasource {
    druid: Druid,
    builder: Builder,
    /// The versions of segments that are known to be ours.
    own_versions: Mutex<BTreeSet<String>>,
}

/// Who builds the segments.
enum Builder {
    Indexer(Indexer),
    Direct(Box<Direct>),
}

impl Datasource {
    pub async fn new(job: &Job, config: &DruidConfig, store: &Store, run: &str, memory: usize) -> Result<Self> {
        let builder = match job.engine {
            Engine::Indexer => Builder::Indexer(Indexer {
                store: store.clone(),
                access: config.store_access.clone(),
                partition_by: job.partition_fields(),
                segment_rows: job.segment_rows,
            }),
            Engine::Direct => Builder::Direct(Box::new(Direct::new(job, config, store, run, memory).await?)),
        };
        Ok(Self { druid: Druid::new(config, &job.datasource)?, builder, own_versions: Mutex::default() })
    }

    /// The most rows that this engine wants in one staged file.
    pub fn file_rows(&self) -> usize {
        match self.builder {
            Builder::Indexer(_) => indexer::FILE_ROWS,
            Builder::Direct(_) => usize::MAX,
        }
    }

    /// Whether each staged file becomes one segment.
    pub fn builds_segments(&self) -> bool {
        matches!(self.builder, Builder::Direct(_))
    }

    /// Whether publishing this chunk still needs its rows, through [`Self::take`], and not only their files.
    pub fn needs_rows(&self, chunk: Interval) -> bool {
        matches!(&self.builder, Builder::Direct(direct) if !direct.has_built(chunk))
    }

    /// Offers the rows of a staged file. It blocks.
    pub fn take(&self, chunk: Interval, part: Part) -> Result<()> {
        match &self.builder {
            Builder::Indexer(_) => Ok(()),
            Builder::Direct(direct) => direct.build(chunk, part),
        }
    }

    /// Refuses a cluster that would not keep these chunks exactly, before any row is read. Gives its retention rules.
    pub async fn check(&self, chunks: &[Interval]) -> Result<Rules> {
        let engine = async {
            match &self.builder {
                Builder::Indexer(_) => Ok(()),
                Builder::Direct(direct) => direct.check(&self.druid).await,
            }
        };
        let (merges_nulls, rules, ()) =
            tokio::try_join!(self.druid.merges_null_and_empty(), self.druid.rules(), engine)?;
        if merges_nulls {
            return Err(Error::data(
                "Druid is in its legacy null mode, where a null price reads as 0 and null equals ''",
            )
            .note("Set druid.generic.useDefaultValueForNull=false on every Druid service."));
        }
        // Druid applies its rules by the real clock.
        let now = chrono::Utc::now();
        match chunks.iter().find_map(|&chunk| Some((chunk, rules.discarding(chunk, now)?))) {
            Some((chunk, rule)) => {
                Err(Error::data(format!("Druid would never serve {chunk}, because of its retention rule {rule}"))
                    .note("Widen the datasource's rules, or leave that time out of --interval."))
            }
            None => Ok(rules),
        }
    }

    /// To be called under a lease, before anything is staged.
    pub async fn begin(&self) -> Result<()> {
        if let Builder::Direct(direct) = &self.builder { direct.begin().await } else { Ok(()) }
    }

    /// Waits for an earlier run's tasks, so that none of them can publish from now on.
    pub async fn settle(&self, tasks: BTreeSet<String>) -> Result<()> {
        for id in tasks {
            // Taking an id that was never submitted makes Druid refuse it, should it still arrive.
            if self.druid.task_state(&id).await? == TaskState::Unknown {
                self.druid.submit(&noop_task(&id, &self.druid.datasource, Duration::from_millis(1))).await?;
            }
            self.druid.await_start(&id).await?;
            self.druid.await_task(&id).await?;
        }
        Ok(())
    }

    /// Even after an error, some chunks may be published.
    pub async fn publish(&self, before: &Survey, versions: &[&Staged], journal: impl Journal) -> Result<()> {
        match &self.builder {
            Builder::Indexer(indexer) => indexer.publish(&self.druid, versions, journal).await,
            Builder::Direct(direct) => {
                let version = direct.publish(&self.druid, &before.timeline, versions, journal).await?;
                self.own_versions.lock().expect("no holder panics").insert(version);
                Ok(())
            }
        }
    }

    /// What publishing this version would send to Druid.
    pub fn preview(&self, version: &Staged) -> Value {
        match &self.builder {
            Builder::Indexer(indexer) => indexer.preview(&self.druid, version),
            Builder::Direct(direct) => direct.preview(version),
        }
    }

    /// Marks unused the old segments that the verified chunks cover whole. One that reaches outside still serves rows.
    pub async fn retire(&self, before: &Survey, verified: impl IntoIterator<Item = Interval>) -> Result<()> {
        let replaced = Interval::union(verified);
        let is_covered = |old: &&Segment| replaced.iter().any(|span| span.covers(old.interval));
        self.druid
            .mark(&before.timeline.segments.iter().filter(is_covered).map(Segment::name).collect::<Vec<_>>(), false)
            .await
    }

    /// Takes new segments out of use, and brings back any old ones that the Coordinator has retired meanwhile.
    pub async fn withdraw(&self, before: &Survey, chunk: Interval, new: &[Segment]) -> Result<()> {
        self.druid.mark(&new.iter().map(Segment::name).collect::<Vec<_>>(), false).await?;
        self.druid
            .mark(&before.timeline.visible(chunk).into_iter().map(Segment::name).collect::<Vec<_>>(), true)
            .await?;
        self.await_withdrawal(chunk, new).await
    }

    /// Removes whatever was prepared for Druid and certainly not published.
    pub async fn tidy(&self) {
        if let Builder::Direct(direct) = &self.builder {
            direct.discard_unpublished().await;
        }
    }
}
