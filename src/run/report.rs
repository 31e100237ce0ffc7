//! How each chunk of a run ended, for the ledger and for the user.

use std::time::Instant;

use indexmap::IndexMap;
use serde::Serialize;

use crate::error::{Error, excerpt};
use crate::interval::Interval;
use crate::ledger::Entry;
use crate::shape::Summary;
use crate::version::{Cause, Version};

#[derive(Clone)]
pub(super) struct Done {
    pub chunk: Interval,
    pub ending: Ending,
}

#[derive(Clone)]
pub(super) enum Ending {
    Published(Version),
    /// A new version that Druid cannot tell from the one it serves.
    Stored(Version),
    Unchanged(Version),
    Adopted(Version),
    /// Behind a drop rule, and so not published.
    Expired {
        rows: u64,
        version: Option<Version>,
    },
    /// It has another loader's rows again.
    Returned,
    Empty,
    Failed {
        error: Error,
        restored: Option<Version>,
    },
}

impl Done {
    pub fn failed(chunk: Interval, error: Error) -> Self {
        Self { chunk, ending: Ending::Failed { error, restored: None } }
    }

    pub fn error(&self) -> Option<&Error> {
        if let Ending::Failed { error, .. } = &self.ending { Some(error) } else { None }
    }

    pub fn is_change(&self) -> bool {
        matches!(self.ending, Ending::Published(_) | Ending::Returned)
    }

    pub fn keeps_files(&self) -> bool {
        match &self.ending {
            Ending::Expired { version, .. } => version.as_ref().is_some_and(|version| !version.staged.files.is_empty()),
            ending => matches!(ending, Ending::Published(_) | Ending::Stored(_) | Ending::Adopted(_)),
        }
    }

    pub fn into_entries(self) -> Vec<Entry> {
        match self.ending {
            Ending::Published(version)
            | Ending::Stored(version)
            | Ending::Adopted(version)
            | Ending::Expired { version: Some(version), .. } => vec![Entry::Version(version)],
            Ending::Returned => vec![Entry::Returned(self.chunk)],
            Ending::Unchanged(_) | Ending::Empty | Ending::Expired { version: None, .. } => {
                vec![Entry::Checked(self.chunk)]
            }
            Ending::Failed { error, restored } => {
                let failed = Entry::Failed { chunk: self.chunk, error: excerpt(&error.message, 600) };
                restored.map(Entry::Version).into_iter().chain([failed]).collect()
            }
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Loaded,
    Unchanged,
    Cleared,
    Empty,
    Expired,
    Adopted,
    Returned,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct ChunkReport {
    pub interval: Interval,
    pub outcome: Outcome,
    pub rows: u64,
    pub version: Option<u32>,
    /// Before they were grouped or clustered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_in: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    /// The earlier version whose rows a rollback gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored: Option<u32>,
    #[serde(skip)]
    pub error: Option<Error>,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub chunks: Vec<ChunkReport>,
    /// The time spent in each step.
    pub seconds: IndexMap<&'static str, f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<Summary>,
    /// It does not fail the load.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub superset_error: Option<String>,
    /// A failure that came after the chunks were dealt with.
    #[serde(skip)]
    pub afterwards: Option<Error>,
}

impl Report {
    pub(super) fn new(done: &[Done]) -> Self {
        let chunk = |done: &Done| {
            let (outcome, version, error) = match &done.ending {
                Ending::Published(version) if version.staged.rows() == 0 => (Outcome::Cleared, Some(version), None),
                Ending::Published(version) => (Outcome::Loaded, Some(version), None),
                Ending::Stored(version) | Ending::Unchanged(version) => (Outcome::Unchanged, Some(version), None),
                Ending::Adopted(version) => (Outcome::Adopted, Some(version), None),
                Ending::Expired { version, .. } => (Outcome::Expired, version.as_ref(), None),
                Ending::Returned => (Outcome::Returned, None, None),
                Ending::Empty => (Outcome::Empty, None, None),
                Ending::Failed { error, .. } => (Outcome::Failed, None, Some(error.clone())),
            };
            ChunkReport {
                interval: done.chunk,
                outcome,
                rows: if let Ending::Expired { rows, .. } = done.ending {
                    rows
                } else {
                    version.map_or(0, |version| version.staged.rows())
                },
                version: version.map(|version| version.number),
                rows_in: version.and_then(|version| version.staged.rows_in),
                digest: version.map(|version| format!("{:032x}", version.staged.digest.stored)),
                restored: match done.ending {
                    Ending::Published(Version { cause: Cause::Rollback(number @ 1..), .. }) => Some(number),
                    _ => None,
                },
                error,
            }
        };
        let mut chunks: Vec<ChunkReport> = done.iter().map(chunk).collect();
        chunks.sort_by_key(|chunk| chunk.interval);
        Self { chunks, ..Self::default() }
    }

    /// The first chunk's failure, with the messages of any that failed differently.
    pub fn error(&self) -> Option<Error> {
        const SHOWN: usize = 5;
        let mut errors: Vec<&Error> =
            self.chunks.iter().filter_map(|chunk| chunk.error.as_ref()).chain(&self.afterwards).collect();
        errors.dedup();
        errors.into_iter().take(SHOWN).cloned().reduce(Error::note)
    }

    pub(super) fn absorb(&mut self, other: Self) {
        self.chunks.extend(other.chunks);
        other.seconds.into_iter().for_each(|(step, seconds)| *self.seconds.entry(step).or_default() += seconds);
        self.superset_error = other.superset_error;
        self.afterwards = self.afterwards.take().or(other.afterwards);
        self.cluster = [self.cluster, other.cluster].into_iter().flatten().reduce(Summary::plus);
    }

    /// Fails every chunk that had not failed already.
    pub(super) fn fail(&mut self, error: Error) {
        for chunk in self.chunks.iter_mut().filter(|chunk| chunk.error.is_none()) {
            (chunk.outcome, chunk.error) = (Outcome::Failed, Some(error.clone()));
        }
        self.afterwards = Some(error);
    }
}

#[derive(Default)]
pub(super) struct Stopwatch {
    running: Option<(&'static str, Instant)>,
    seconds: IndexMap<&'static str, f64>,
}

impl Stopwatch {
    pub fn step(&mut self, next: Option<&'static str>) {
        if let Some((name, started)) = std::mem::replace(&mut self.running, next.map(|name| (name, Instant::now()))) {
            *self.seconds.entry(name).or_default() += started.elapsed().as_millis() as f64 / 1000.0;
        }
    }

    pub fn finish(mut self) -> IndexMap<&'static str, f64> {
        self.step(None);
        self.seconds
    }
}

/// The name under which an outcome or a state appears in JSON, so that text says the same.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}
