//! What the ledger says of each chunk.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::druid::{Druid, TaskState};
use crate::error::Result;
use crate::interval::Interval;
use crate::job::{Job, Schedule};
use crate::ledger::{self, Chunk, Holder, Ledger};
use crate::store::Store;

/// From the one that least needs a look to the one that most does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Loaded,
    /// It lies behind a drop rule, so its rows are not served.
    Expired,
    Cleared,
    /// The source has never had rows for it.
    Empty,
    Running,
    /// It was rolled back or deleted, and only `ingest --interval` loads it again.
    Held,
    /// No run has tried it.
    Missing,
    /// A task was submitted and has ended, and no run has verified the outcome.
    Unverified,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Status {
    pub datasource: String,
    pub is_paused: bool,
    /// The end of the newest chunk that has rows, other than those in the future.
    pub loaded_until: Option<DateTime<Utc>>,
    pub chunks: Vec<ChunkStatus>,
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

/// Of the given chunks, or else of all from the first to the last that is known or due. A gap is then one entry.
pub async fn status(job: &Job, chunks: Option<&[Interval]>, now: DateTime<Utc>) -> Result<Status> {
    let (store, home) = (Store::open(&job.store).await, job.home());
    let (ledger, mut holders) = tokio::try_join!(Ledger::open(&store, &home), ledger::holders(&store, &home))?;
    holders.retain(Holder::is_live);
    let known: BTreeMap<Interval, Option<&Chunk>> = match chunks {
        Some(chunks) => chunks.iter().map(|&chunk| (chunk, ledger.chunk(chunk))).collect(),
        None => {
            let covered = Interval::union(ledger.chunks().map(|(interval, _)| interval));
            let busy = Interval::union(
                holders.iter().flat_map(|holder| holder.spans.clone()).filter(|&span| span != Interval::ETERNITY),
            );
            let due = job
                .schedule
                .as_ref()
                .and_then(Schedule::timetable)
                .map(|timetable| timetable.complete(now.timestamp_millis()));
            let all = Interval::span(covered.iter().chain(&busy).copied().chain(due.filter(|due| due.length() > 0)));
            let idle = all.into_iter().flat_map(|all| all.without(&covered)).flat_map(|gap| gap.without(&busy));
            let gaps = idle.chain(busy.iter().flat_map(|span| span.without(&covered))).map(|gap| (gap, None));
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
            at: chunk.and_then(|chunk| chunk.read_at),
            error: chunk.and_then(|chunk| chunk.error.clone()),
        }
    };
    let begun = ledger.chunks().take_while(|(interval, _)| interval.start <= now.timestamp_millis());
    let newest = begun.filter(|(_, chunk)| chunk.current.is_some_and(|current| current.rows > 0)).last();
    Ok(Status {
        datasource: job.datasource.clone(),
        is_paused: ledger.is_paused(),
        loaded_until: newest.and_then(|(chunk, _)| DateTime::from_timestamp_millis(chunk.end)),
        chunks: known.into_iter().map(status).collect(),
    })
}

/// Those of the tasks that Druid is running. Status is wanted most when Druid is down, so that is no error.
async fn running<'a>(job: &Job, tasks: HashSet<&'a String>) -> HashSet<&'a String> {
    let mut running = HashSet::new();
    let druid = job.druid().filter(|_| !tasks.is_empty()).map(|config| Druid::new(config, &job.datasource));
    let Some(Ok(druid)) = druid else { return running };
    for task in tasks {
        match druid.task_state(task).await {
            Ok(state) => running.extend((state == TaskState::Running).then_some(task)),
            Err(_) => break,
        }
    }
    running
}
