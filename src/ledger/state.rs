//! What replaying the records gives. A checkpoint is one of these.

use std::collections::BTreeMap;
use std::ops::Not;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::record::{Duty, Entry, Event, Outline, Quiet, Record};
use crate::interval::Interval;
use crate::version::{Cause, Feed, Version};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The number of the last record applied.
    pub records: u64,
    pub chunks: BTreeMap<Interval, Chunk>,
    /// With the record that holds it.
    pub feed: Option<(u64, Feed)>,
    /// An upsert's runs that can still be rolled back, oldest first.
    pub runs: Vec<Undoable>,
    pub is_paused: bool,
    pub outline: Option<Outline>,
    pub owed: BTreeMap<Duty, Debt>,
    pub quiet: Option<Quiet>,
}

/// Kept small, because a checkpoint has one for every chunk.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Chunk {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current: Option<Kept>,
    /// The superseded versions that are still kept, oldest first, each with when it was superseded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<(Kept, DateTime<Utc>)>,
    /// The greatest version number so far.
    pub versions: u32,
    #[serde(skip_serializing_if = "Not::not")]
    pub is_held: bool,
    /// The record of a plan for it that is neither finished nor abandoned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<u64>,
    /// Tasks that may have changed the chunk since `current` was verified.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub open_tasks: Vec<String>,
    /// Why the latest run failed, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// When the last run that succeeded began to read it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Kept {
    pub version: u32,
    pub rows: u64,
    /// The record that holds the whole version.
    pub record: u64,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_expired: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Undoable {
    pub record: u64,
    pub at: DateTime<Utc>,
    /// The record of the feed before it.
    pub feed_before: Option<u64>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Debt {
    pub span: Interval,
    /// The last record that added to it.
    pub record: u64,
}

impl Chunk {
    pub fn may_have_rows(&self) -> bool {
        self.current.is_some_and(|current| current.rows > 0) || !self.open_tasks.is_empty()
    }

    /// Whether its last run ended well.
    pub fn is_sound(&self) -> bool {
        self.read_at.is_some() && self.error.is_none() && self.plan.is_none() && self.open_tasks.is_empty()
    }

    /// Oldest first.
    pub fn kept(&self) -> impl DoubleEndedIterator<Item = Kept> {
        self.earlier.iter().map(|&(kept, _)| kept).chain(self.current)
    }

    fn settle(&mut self, at: DateTime<Utc>, is_held: bool) {
        (self.read_at, self.is_held, self.plan, self.error) = (Some(at), is_held, None, None);
        self.open_tasks.clear();
    }

    fn supersede(&mut self, next: Option<Kept>, at: DateTime<Utc>) {
        // A version that is published again after a failure is not superseded by itself.
        let is_another = |old: &Kept| next.is_none_or(|next| next.version != old.version);
        self.earlier.extend(self.current.filter(is_another).map(|old| (old, at)));
        self.current = next;
        self.versions = self.versions.max(next.map_or(0, |next| next.version));
    }
}

impl State {
    pub fn apply(&mut self, record: &Record) {
        self.records += 1;
        self.quiet = None;
        match &record.event {
            Event::Fence(_) => {}
            Event::Plan(plan) => {
                plan.versions
                    .iter()
                    .for_each(|version| self.chunks.entry(version.chunk()).or_default().plan = Some(self.records));
            }
            Event::Task { id, chunks } => {
                for &chunk in chunks {
                    let chunk = self.chunks.entry(chunk).or_default();
                    chunk.error = None;
                    chunk.open_tasks.push(id.clone());
                }
            }
            Event::Commit(entries) => {
                self.note_run(record);
                entries.iter().for_each(|entry| self.apply_entry(entry, record.at));
            }
            Event::Quiet(quiet) => self.quiet = (quiet.after + 1 == self.records).then(|| quiet.clone()),
        }
    }

    /// Keeps track of which runs an upsert can undo, and of whether its index still describes the chunks.
    fn note_run(&mut self, Record { event, at, .. }: &Record) {
        // A version that a failed run restored is the one that the index describes.
        let is_new =
            |version: &&Version| self.chunks.get(&version.chunk()).is_none_or(|chunk| version.number > chunk.versions);
        match (event.versions().find(is_new).map(|version| version.cause), event.feed()) {
            (None, _) | (Some(Cause::Rollback(_) | Cause::Expiry), Some(_)) => {}
            (Some(Cause::Load | Cause::Delete), Some(_)) => {
                self.runs.push(Undoable {
                    record: self.records,
                    at: *at,
                    feed_before: self.feed.as_ref().map(|(record, _)| *record),
                });
            }
            (Some(Cause::Adopt), _) | (_, None) => {
                self.runs.clear();
                self.feed.iter_mut().for_each(|(_, feed)| feed.is_indexed = false);
            }
        }
    }

    fn apply_entry(&mut self, entry: &Entry, at: DateTime<Utc>) {
        let record = self.records;
        match entry {
            Entry::Version(version) => {
                let rows = version.staged.rows();
                let is_expired = version.cause == Cause::Expiry || (version.mark.is_none() && rows > 0);
                let chunk = self.chunk(version.chunk());
                chunk.supersede(Some(Kept { version: version.number, rows, record, is_expired }), at);
                chunk.settle(at, version.is_held);
            }
            Entry::Checked(chunk) => self.chunk(*chunk).settle(at, false),
            Entry::Failed { chunk, error } => self.chunk(*chunk).error = Some(error.clone()),
            Entry::Abandoned(chunk) => {
                let state = self.chunk(*chunk);
                state.plan = None;
                // It had nothing but the plan.
                if state.read_at.is_none() && state.error.is_none() && state.open_tasks.is_empty() {
                    self.chunks.remove(chunk);
                }
            }
            Entry::Void(task) => {
                self.chunks.values_mut().for_each(|chunk| chunk.open_tasks.retain(|open| open != task))
            }
            Entry::Returned(chunk) => {
                self.chunk(*chunk).supersede(None, at);
                self.chunk(*chunk).settle(at, true);
            }
            Entry::Forgotten { chunk, before } => {
                let earlier = &mut self.chunk(*chunk).earlier;
                let latest = earlier.extract_if(.., |(_, superseded)| *superseded < *before).map(|(_, at)| at).max();
                // The run that superseded it can no longer be undone, and so neither can those before.
                self.runs.retain(|run| Some(run.at) > latest);
            }
            Entry::Feed(feed) => self.feed = Some((record, feed.clone())),
            Entry::Undone(from) => self.runs.retain(|run| run.record < *from),
            Entry::Outline(outline) => self.outline = Some(outline.clone()),
            Entry::Paused(is_paused) => self.is_paused = *is_paused,
            &Entry::Owed { duty, span } => {
                let span = Interval::span(self.owed.get(&duty).map(|debt| debt.span).into_iter().chain([span]))
                    .unwrap_or(span);
                self.owed.insert(duty, Debt { span, record });
            }
            Entry::Paid { duty, through } => self.owed.retain(|own, debt| own != duty || debt.record > *through),
        }
    }

    fn chunk(&mut self, chunk: Interval) -> &mut Chunk {
        self.chunks.entry(chunk).or_default()
    }
}
