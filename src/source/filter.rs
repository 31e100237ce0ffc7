//! Conditions on a time column, for the databases that can compare times.

use chrono::{DateTime, Offset, TimeZone};
use chrono_tz::Tz;

use crate::interval::{Interval, iso};
use crate::transform::{LONGEST_DAY, Window};

const HOUR_MILLIS: i64 = 3_600_000;

/// How a time column counts, for those that the database can compare.
#[derive(Clone, Copy)]
pub enum Clock {
    Instant,
    Local(Tz),
    Epoch { unit_micros: i64 },
}

impl Clock {
    /// What this clock shows at an instant.
    pub fn reading(self, instant: i64) -> i64 {
        let Self::Local(zone) = self else { return instant };
        instant + offset_millis(zone, instant)
    }

    /// The interval on this clock. Where the clocks change at a bound, it takes in the doubtful times, which are then refused.
    fn bounds(self, interval: Interval) -> Interval {
        let readings = |bound: i64| [self.reading(bound - 1) + 1, self.reading(bound)];
        let ([a, b], [c, d]) = (readings(interval.start), readings(interval.end));
        Interval { start: a.min(b), end: c.max(d) }
    }

    pub fn literal(self, millis: i64) -> String {
        match self {
            Self::Instant => format!("TIMESTAMPTZ '{}'", iso(millis)),
            Self::Local(_) => format!("TIMESTAMP '{}'", iso(millis).trim_end_matches('Z')),
            Self::Epoch { unit_micros } => (millis * 1000 / unit_micros).to_string(),
        }
    }
}

/// How far ahead of UTC a zone's clocks are.
pub fn offset_millis(zone: impl TimeZone, instant: i64) -> i64 {
    let utc = DateTime::from_timestamp_millis(instant).unwrap_or_default().naive_utc();
    i64::from(zone.offset_from_utc_datetime(&utc).fix().local_minus_utc()) * 1000
}

/// A stamp that has no zone is read in the job's, but may have been written in UTC or by the server's clock. This is the
/// earliest that a change made from `instant` on can then seem to be.
pub fn earliest_reading(instant: i64, zone: Tz, server_offset: i64) -> i64 {
    // The server's clocks may be about to go back, and the job's may just have.
    let server = if server_offset == 0 { 0 } else { server_offset - HOUR_MILLIS };
    let own = offset_millis(zone, instant).max(offset_millis(zone, instant - LONGEST_DAY));
    instant + (server.min(0) - own).min(0)
}

pub struct TimeFilter {
    pub column: String,
    pub clock: Clock,
    pub nullable: bool,
    /// MySQL's zero date is another way to have no time.
    pub may_be_zero: bool,
    /// A change that is stamped with only its day may have come at any time of that day.
    pub is_date: bool,
}

impl TimeFilter {
    /// So many conditions that share out the window's rows, or fewer. With none, every row is read.
    pub fn conditions(&self, window: Window, count: usize) -> Vec<String> {
        match window {
            Window::Filter(interval) => self.slices(interval, count),
            Window::Since(since) if since > Interval::ALL.start => {
                vec![self.since(if self.is_date { since - LONGEST_DAY } else { since })]
            }
            _ => Vec::new(),
        }
    }

    fn since(&self, since: i64) -> String {
        let Self { column, clock, .. } = self;
        // An hour's margin covers a change of the clocks; pinning then filters exactly.
        let margin = if matches!(clock, Clock::Local(zone) if *zone != Tz::UTC) { HOUR_MILLIS } else { 0 };
        let start = clock.literal(clock.bounds(Interval { start: since, end: since }).start - margin);
        self.or_timeless(format!("{column} >= {start}"))
    }

    fn or_timeless(&self, range: String) -> String {
        let tests = [(self.nullable, "IS NULL"), (self.may_be_zero, "= 0")].into_iter().filter(|(applies, _)| *applies);
        let others: String = tests.map(|(_, test)| format!(" OR {} {test}", self.column)).collect();
        if others.is_empty() { range } else { format!("({range}{others})") }
    }

    /// Conditions that share out the interval. The first also takes the rows with no time, so that they can be counted.
    fn slices(&self, interval: Interval, count: usize) -> Vec<String> {
        let Self { column, clock, .. } = self;
        let bounds = clock.bounds(interval);
        let cut = |slice: usize| bounds.start + bounds.length() * slice as i64 / count as i64;
        let condition = |slice| {
            let (start, end) = (clock.literal(cut(slice)), cut(slice + 1));
            let range = match clock {
                // MySQL then unpacks each time once, and not twice. No database has less than a microsecond.
                Clock::Local(_) => {
                    format!("{column} BETWEEN {start} AND TIMESTAMP '{}'", iso(end - 1).replace('Z', "999"))
                }
                _ => format!("{column} >= {start} AND {column} < {}", clock.literal(end)),
            };
            if slice == 0 { self.or_timeless(range) } else { range }
        };
        (0..count).map(condition).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interval::parse_iso;

    #[test]
    fn a_stamp_in_utc_is_read_in_summer_time_just_after_that_ends() {
        let earliest = earliest_reading(parse_iso("2027-10-31T01:10:00Z").unwrap(), Tz::Europe__Berlin, 0);
        assert_eq!(iso(earliest), "2027-10-30T23:10:00.000Z");
    }
}
