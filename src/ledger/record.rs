//! The ledger's records, and the state that replaying them gives. `docs/formats.md` describes both.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::interval::Interval;
use crate::version::{Feed, Version};

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub run: String,
    pub at: DateTime<Utc>,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A Druid task with this id is about to be submitted, and may change these chunks.
    Task { id: String, chunks: Vec<Interval> },
    /// How a run ended, for all its chunks at once.
    Commit(Vec<Entry>),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// Druid serves this version.
    Version(Version),
    /// The source was read, and the chunk needed nothing.
    Checked(Interval),
    /// Where an upsert has got to, with the versions of the same record.
    Feed(Feed),
    Failed {
        chunk: Interval,
        error: String,
    },
    /// Something must follow the changes to this time.
    Owed {
        duty: Duty,
        span: Interval,
    },
    /// It has been done for the changes up to this record.
    Paid {
        duty: Duty,
        through: u64,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    OnChange,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Debt {
    pub span: Interval,
    /// The last record that added to it.
    pub record: u64,
}

impl Event {
    /// The chunks on which this event acts. A failure changes nothing, and so stands in nobody's way.
    pub fn chunks(&self) -> Vec<Interval> {
        let chunk = |entry: &Entry| match entry {
            Entry::Version(version) => Some(version.staged.chunk),
            Entry::Checked(chunk) => Some(*chunk),
            Entry::Feed(_) => Some(Interval::ALL),
            Entry::Failed { .. } | Entry::Owed { .. } | Entry::Paid { .. } => None,
        };
        match self {
            Self::Task { chunks, .. } => chunks.clone(),
            Self::Commit(entries) => entries.iter().filter_map(chunk).collect(),
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The number of the last record applied.
    pub records: u64,
    pub chunks: BTreeMap<Interval, Chunk>,
    pub feed: Option<Feed>,
    pub owed: BTreeMap<Duty, Debt>,
}

/// Kept small, because a checkpoint has one for every chunk.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Chunk {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current: Option<Current>,
    /// Tasks that may have changed the chunk since `current` was verified.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_tasks: Vec<String>,
    /// Why the latest run failed, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub at: DateTime<Utc>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Current {
    pub version: u32,
    pub rows: u64,
    /// The record that holds the whole version.
    pub record: u64,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_expired: bool,
}

impl Chunk {
    pub fn may_have_rows(&self) -> bool {
        self.current.is_some_and(|current| current.rows > 0) || !self.open_tasks.is_empty()
    }
}

impl State {
    pub fn apply(&mut self, record: &Record) {
        self.records += 1;
        let number = self.records;
        if let (Event::Commit(entries), Some(feed)) = (&record.event, &mut self.feed) {
            // A version that an upsert restored is the one that its index describes.
            let is_new = |version: &Version| {
                self.chunks
                    .get(&version.staged.chunk)
                    .and_then(|chunk| chunk.current)
                    .is_none_or(|current| current.version != version.number)
            };
            feed.is_indexed &= !entries.iter().any(|entry| matches!(entry, Entry::Version(version) if is_new(version)));
        }
        let mut update = |interval: Interval, change: &dyn Fn(&mut Chunk)| {
            let chunk = self.chunks.entry(interval).or_default();
            (chunk.at, chunk.error) = (record.at, None);
            change(chunk);
        };
        match &record.event {
            Event::Task { id, chunks } => {
                chunks.iter().for_each(|&chunk| update(chunk, &|chunk| chunk.open_tasks.push(id.clone())))
            }
            Event::Commit(entries) => entries.iter().for_each(|entry| match entry {
                Entry::Version(version) => update(version.staged.chunk, &|chunk| {
                    chunk.current = Some(Current {
                        version: version.number,
                        rows: version.staged.rows(),
                        record: number,
                        is_expired: version.druid_version.is_none() && version.staged.rows() > 0,
                    });
                    chunk.open_tasks.clear();
                }),
                Entry::Feed(feed) => self.feed = Some(feed.clone()),
                &Entry::Owed { duty, span } => {
                    let span = Interval::span(self.owed.get(&duty).map(|debt| debt.span).into_iter().chain([span]))
                        .unwrap_or(span);
                    self.owed.insert(duty, Debt { span, record: number });
                }
                Entry::Paid { duty, through } => self.owed.retain(|own, debt| own != duty || debt.record > *through),
                Entry::Checked(chunk) => update(*chunk, &|chunk| chunk.open_tasks.clear()),
                Entry::Failed { chunk, error } => update(*chunk, &|chunk| chunk.error = Some(error.clone())),
            }),
        }
    }
}
