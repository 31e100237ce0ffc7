//! What a target holds before a run publishes.

use std::collections::{BTreeSet, HashMap};

use crate::druid::Timeline;
use crate::interval::Interval;
use crate::version::{SegmentName, Version};

#[derive(Clone, Default)]
pub struct Survey {
    /// A chunk that is left out has no rows.
    pub(super) chunks: HashMap<Interval, Found>,
    /// In Druid a greater mark is a later one, and rules drop rows. In a table, any difference is someone's change.
    pub(super) is_druid: bool,
    /// Whether there is no such table.
    pub is_missing: bool,
    /// Empty, unless the target is Druid.
    pub(super) timeline: Timeline,
}

#[derive(Clone, PartialEq)]
pub struct Found {
    /// None while some cannot be counted.
    pub rows: Option<u64>,
    /// Those of the loads whose rows it has. Compaction leaves none.
    pub marks: BTreeSet<String>,
    /// What a version that adopts these rows is marked with.
    pub newest_mark: Option<String>,
    pub segments: Vec<SegmentName>,
}

impl Survey {
    /// Whether the chunk has rows, or will once its segments load.
    pub fn has_rows(&self, chunk: Interval) -> bool {
        self.rows(chunk) != Some(0)
    }

    pub fn rows(&self, chunk: Interval) -> Option<u64> {
        self.chunks.get(&chunk).map_or(Some(0), |found| found.rows)
    }

    /// Whether the chunk's rows are this version's. Another loader's could have equal figures, and differ in a string.
    pub fn descends_from(&self, version: &Version) -> bool {
        self.rows(version.chunk()) == Some(version.staged.rows()) && self.other_marks(version).next().is_none()
    }

    /// Whether something else has written to the chunk since this version.
    pub fn is_overwritten(&self, version: &Version) -> bool {
        if !self.is_druid {
            return !self.descends_from(version);
        }
        self.other_marks(version).any(|mark| Some(mark) > version.mark.as_ref())
            || self.rows(version.chunk()) > Some(version.staged.rows())
    }

    /// The segments that hold the chunk's rows.
    pub fn segments(&self, chunk: Interval) -> Vec<SegmentName> {
        self.chunks.get(&chunk).map(|found| found.segments.clone()).unwrap_or_default()
    }

    fn other_marks(&self, version: &Version) -> impl Iterator<Item = &String> {
        let marks = self.chunks.get(&version.chunk()).into_iter().flat_map(|found| &found.marks);
        marks.filter(|&mark| Some(mark) != version.mark.as_ref())
    }
}
