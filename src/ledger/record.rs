//! The ledger's records. `docs/formats.md` describes them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::interval::Interval;
use crate::version::{Feed, Version};

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub run: String,
    /// When the run began to read.
    pub at: DateTime<Utc>,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// These runs have lost their leases, and may record nothing more.
    Fence(Vec<String>),
    Plan(Plan),
    /// A task with this id is about to be submitted, and may change these chunks.
    Task {
        id: String,
        chunks: Vec<Interval>,
    },
    /// How a run ended, for all its chunks at once.
    Commit(Vec<Entry>),
    Quiet(Quiet),
}

/// What a run is about to publish, so that another can finish it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub versions: Vec<Version>,
    /// What is true only once all of them are served, such as an upsert's feed.
    pub together: Vec<Entry>,
}

/// Nothing is due for a while. It holds only for as long as it is the last record.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quiet {
    /// The last record that was taken into account.
    pub after: u64,
    /// In epoch milliseconds.
    pub until: i64,
    /// The fingerprint of the job that it was worked out for.
    pub job: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    /// This version is served.
    Version(Version),
    /// The source was read, and the chunk needed nothing.
    Checked(Interval),
    Failed {
        chunk: Interval,
        error: String,
    },
    /// The chunk's plan is not to be finished.
    Abandoned(Interval),
    /// The task with this id certainly changed nothing, and never will.
    Void(String),
    /// The chunk has another loader's rows again, and is held.
    Returned(Interval),
    /// The chunk's versions that were superseded before this time are no longer kept.
    Forgotten {
        chunk: Interval,
        before: DateTime<Utc>,
    },
    /// Where an upsert has got to, with the versions of the same record.
    Feed(Feed),
    /// An upsert's runs from this record on are rolled back.
    Undone(u64),
    Paused(bool),
    /// The columns and key that loads have from now on.
    Outline(Outline),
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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline {
    pub key: Vec<String>,
    pub columns: Vec<OutlinedColumn>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutlinedColumn {
    pub name: String,
    /// Its type, without what makes no difference to its values.
    pub pinned: String,
    /// What the target calls it, if it has it.
    pub field: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    OnChange,
    Superset,
}

impl Event {
    pub fn entries(&self) -> &[Entry] {
        match self {
            Self::Commit(entries) | Self::Plan(Plan { together: entries, .. }) => entries,
            _ => &[],
        }
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        let planned = if let Self::Plan(plan) = self { &plan.versions[..] } else { &[] };
        let entries = self.entries().iter();
        entries
            .filter_map(|entry| if let Entry::Version(version) = entry { Some(version) } else { None })
            .chain(planned)
    }

    pub fn feed(&self) -> Option<&Feed> {
        self.entries().iter().find_map(|entry| if let Entry::Feed(feed) = entry { Some(feed) } else { None })
    }
}
