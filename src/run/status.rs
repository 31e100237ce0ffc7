//! What the ledger says of each chunk.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::druid::{Druid, TaskState};
use crate::error::Result;
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::{self, Chunk, Holder, Ledger};
use crate::store::Store;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Loaded,
    Cleared,
    /// It lies behind a drop rule, so its rows are staged and not served.
    Expired,
    /// The source has never had rows for it.
    Empty,
    /// No run has tried it.
    Missing,
    /// It was rolled back or deleted, and only `ingest --interval` loads it again.
    Held,
    Failed,
    Running,
    /// A task was submitted and has ended, and no run has verified the outcome.
    Unverified,
}

#[derive(Debug, Serialize)]
pub struct ChunkStatus {
    pub interval: Interval,
    pub state: State,
    /// Of the last verified version.
    pub rows: u64,
    pub version: Option<u32>,
    pub at: Option<DateTime<Utc>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Of the given chunks, or else of all from the first to the last that the ledger knows. A gap is then one entry.
pub async fn status(job: &Job, chunks: Option<&[Interval]>) -> Result<Vec<ChunkStatus>> {
    let store = Store::open(&job.store).await;
    let (ledger, mut holders) =
        tokio::try_join!(Ledger::open(&store, &job.datasource), ledger::holders(&store, &job.datasource))?;
    holders.retain(Holder::is_live);
    let known: BTreeMap<Interval, Option<&Chunk>> = match chunks {
        Some(chunks) => chunks.iter().map(|&chunk| (chunk, ledger.chunk(chunk))).collect(),
        None => {
            let covered = Interval::union(ledger.chunks().map(|(interval, _)| interval));
            let gaps = covered.windows(2).map(|pair| (Interval { start: pair[0].end, end: pair[1].start }, None));
            ledger.chunks().map(|(interval, chunk)| (interval, Some(chunk))).chain(gaps).collect()
        }
    };
    let unfinished = known.values().flatten().filter(|chunk| chunk.error.is_none());
    let running = running(job, unfinished.filter_map(|chunk| chunk.open_tasks.last()).collect()).await;

    // A run that holds the whole datasource is at work only where it has a plan.
    let is_worked_on = |interval: Interval, chunk: Option<&Chunk>| {
        let is_planned = chunk.is_some_and(|chunk| chunk.plan.is_some());
        holders
            .iter()
            .any(|holder| holder.holds(interval) && (is_planned || !holder.spans.contains(&Interval::ETERNITY)))
    };
    let status = |(interval, chunk): (Interval, Option<&Chunk>)| {
        let current = chunk.and_then(|chunk| chunk.current);
        let state = match (chunk, chunk.and_then(|chunk| chunk.open_tasks.last()), current) {
            _ if is_worked_on(interval, chunk) => State::Running,
            (None, ..) => State::Missing,
            (Some(Chunk { error: Some(_), .. }), ..) => State::Failed,
            (_, Some(task), _) if running.contains(task) => State::Running,
            (_, Some(_), _) => State::Unverified,
            (Some(Chunk { is_held: true, .. }), ..) => State::Held,
            (_, _, None) => State::Empty,
            (_, _, Some(current)) if current.is_expired => State::Expired,
            (_, _, Some(current)) if current.rows == 0 => State::Cleared,
            (_, _, Some(_)) => State::Loaded,
        };
        ChunkStatus {
            interval,
            state,
            rows: current.map_or(0, |current| current.rows),
            version: current.map(|current| current.version),
            at: chunk.map(|chunk| chunk.at),
            error: chunk.and_then(|chunk| chunk.error.clone()),
        }
    };
    Ok(known.into_iter().map(status).collect())
}

/// Those of the tasks that Druid is running. Status is wanted most when Druid is down, so that is no error.
async fn running<'a>(job: &Job, tasks: HashSet<&'a String>) -> HashSet<&'a String> {
    let mut running = HashSet::new();
    let Some(Ok(druid)) = (!tasks.is_empty()).then(|| Druid::new(&job.druid, &job.datasource)) else { return running };
    for task in tasks {
        match druid.task_state(task).await {
            Ok(state) => running.extend((state == TaskState::Running).then_some(task)),
            Err(_) => break,
        }
    }
    running
}
