//! Half-open intervals of time, and how a job cuts time into chunks.

mod calendar;
mod period;
mod text;

use std::fmt;

use chrono::{DateTime, SecondsFormat};
use serde::{Deserialize, Serialize};

pub use calendar::{Calendar, Chunks, Granularity, MAX_CHUNKS, first_instant, sole_instant, too_many_chunks};
pub use period::Period;
pub use text::{Precision, Written};

pub const DAY_MILLIS: i64 = 86_400_000;

/// `start..end`, in epoch milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Interval {
    pub start: i64,
    pub end: i64,
}

impl Interval {
    /// The years 1 to 9999, in which every time lies.
    pub const ALL: Self = Self { start: -62_135_596_800_000, end: 253_402_300_799_999 };

    /// Druid's own name for all time, and the one chunk of `granularity = "all"`.
    pub const ETERNITY: Self = Self { start: i64::MIN / 2, end: i64::MAX / 2 };

    pub fn length(self) -> i64 {
        self.end - self.start
    }

    pub fn holds(self, instant: i64) -> bool {
        (self.start..self.end).contains(&instant)
    }

    pub fn covers(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start < other.end && other.start < self.end
    }

    /// The part of this interval that lies in `other`, which must overlap it.
    pub fn within(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    /// The one of these, which must be in order and apart, that holds an instant.
    pub fn holding(intervals: &[Self], instant: i64) -> Option<Self> {
        intervals.get(intervals.partition_point(|one| one.end <= instant)).copied().filter(|one| one.holds(instant))
    }

    /// From the earliest start to the latest end.
    pub fn span(intervals: impl IntoIterator<Item = Self>) -> Option<Self> {
        intervals.into_iter().reduce(|a, b| Self { start: a.start.min(b.start), end: a.end.max(b.end) })
    }

    /// The fewest intervals that cover the same time, in order.
    pub fn union(intervals: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut intervals: Vec<Self> = intervals.into_iter().collect();
        intervals.sort();
        intervals.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            if joins {
                last.end = last.end.max(next.end);
            }
            joins
        });
        intervals
    }

    /// What is left of this interval without the others, which must be a [`Self::union`].
    pub fn without(self, others: &[Self]) -> Vec<Self> {
        let (mut left, mut start) = (Vec::new(), self.start);
        for other in others[others.partition_point(|other| other.end <= self.start)..]
            .iter()
            .take_while(|other| other.start < self.end)
        {
            left.extend((start < other.start).then_some(Self { start, end: other.start }));
            start = other.end;
        }
        left.extend((start < self.end).then_some(Self { start, ..self }));
        left
    }

    /// The start, in a form that suits file names and task ids.
    pub fn slug(self) -> String {
        if self == Self::ETERNITY {
            "all".to_owned()
        } else {
            iso(self.start).replace(['-', ':'], "").replace(".000", "")
        }
    }

    /// As short as `--interval` reads it.
    pub fn brief(self) -> String {
        if self == Self::ETERNITY { "all".to_owned() } else { self.to_string().replace(":00.000Z", "Z") }
    }
}

/// An instant as Druid writes it.
pub fn iso(millis: i64) -> String {
    match DateTime::from_timestamp_millis(millis) {
        Some(instant) => instant.to_rfc3339_opts(SecondsFormat::Millis, true),
        None if millis < 0 => "-146136543-09-08T08:23:32.096Z".to_owned(),
        None => "146140482-04-24T15:36:27.903Z".to_owned(),
    }
}

/// Reads an instant that Druid wrote. The ends of its "eternity" lie outside the calendar.
pub fn parse_iso(text: &str) -> Option<i64> {
    if let Ok(instant) = DateTime::parse_from_rfc3339(text) {
        return Some(instant.timestamp_millis());
    }
    match text.strip_prefix('-') {
        Some(_) => Some(Interval::ETERNITY.start),
        None => (text.split('-').next()?.parse::<u64>().ok()? > 9999).then_some(Interval::ETERNITY.end),
    }
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", iso(self.start), iso(self.end))
    }
}

impl From<Interval> for String {
    fn from(interval: Interval) -> Self {
        interval.to_string()
    }
}

impl TryFrom<String> for Interval {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.split_once('/')
            .and_then(|(start, end)| Some(Self { start: parse_iso(start)?, end: parse_iso(end)? }))
            .ok_or_else(|| format!("`{text}` is not an interval"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn union_joins_what_touches_and_keeps_gaps() {
        let span = |start, end| Interval { start, end };
        assert_eq!(Interval::union([span(5, 6), span(0, 4), span(1, 2), span(6, 8)]), [span(0, 4), span(5, 8)]);
    }

    #[test]
    fn druids_eternity_covers_every_hour() {
        let text = "-146136543-09-08T08:23:32.096Z/146140482-04-24T15:36:27.903Z";
        assert!(Interval::try_from(text.to_owned()).unwrap().covers(Interval { start: -1 << 50, end: 1 << 50 }));
    }
}
