//! Chunk boundaries in a job's zone, and the intervals that users type.

use chrono::{DateTime, Datelike, MappedLocalTime, NaiveDateTime, NaiveTime, TimeDelta, TimeZone, Timelike};
use chrono_tz::{GapInfo, Tz};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Interval, Period, Precision, Written};
use crate::error::{Error, Result};

/// More than two years of hours.
pub const MAX_CHUNKS: usize = 20_000;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Granularity {
    Minute,
    #[default]
    Hour,
    SixHour,
    Day,
    Month,
    Year,
    All,
}

impl Granularity {
    pub fn period(self) -> Period {
        let (months, days, seconds) = match self {
            Self::Minute => (0, 0, 60),
            Self::Hour => (0, 0, 3600),
            Self::SixHour => (0, 0, 6 * 3600),
            Self::Day => (0, 1, 0),
            Self::Month => (1, 0, 0),
            Self::Year | Self::All => (12, 0, 0),
        };
        Period { months, days, seconds }
    }

    fn floor(self, local: NaiveDateTime) -> Option<NaiveDateTime> {
        let date = local.date();
        match self {
            Self::Minute => date.and_hms_opt(local.hour(), local.minute(), 0),
            Self::Hour => date.and_hms_opt(local.hour(), 0, 0),
            Self::SixHour => date.and_hms_opt(local.hour() / 6 * 6, 0, 0),
            Self::Day => Some(date.and_time(NaiveTime::MIN)),
            Self::Month => Some(date.with_day(1)?.and_time(NaiveTime::MIN)),
            Self::Year | Self::All => Some(date.with_ordinal(1)?.and_time(NaiveTime::MIN)),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Calendar {
    pub granularity: Granularity,
    pub zone: Tz,
    /// How long after the usual boundary a chunk begins, by the local clock.
    pub origin: TimeDelta,
}

/// Finds the chunks of many times. It remembers them, since working one out is slow.
pub struct Chunks {
    calendar: Calendar,
    seen: Vec<Interval>,
    last: Interval,
}

impl Chunks {
    pub fn new(calendar: Calendar) -> Self {
        Self { calendar, seen: Vec::new(), last: Interval { start: 0, end: 0 } }
    }

    #[inline(always)]
    pub fn at(&mut self, time: i64) -> Option<Interval> {
        if !self.last.holds(time) {
            self.last = self.find(time)?;
        }
        Some(self.last)
    }

    /// Of those that it has found.
    pub fn count(&self) -> usize {
        self.seen.len()
    }

    fn find(&mut self, time: i64) -> Option<Interval> {
        let position = self.seen.partition_point(|chunk| chunk.end <= time);
        if self.seen.get(position).is_none_or(|chunk| !chunk.holds(time)) {
            self.seen.insert(position, self.calendar.chunk_at(time)?);
        }
        Some(self.seen[position])
    }

    /// For a time that was pinned, and so is in range.
    #[inline]
    pub fn of(&mut self, time: i64) -> Interval {
        self.at(time).expect("a pinned time has a chunk")
    }
}

impl Calendar {
    pub fn new(granularity: Granularity, zone: Tz) -> Self {
        Self { granularity, zone, origin: TimeDelta::zero() }
    }

    /// Moves the boundaries so that a chunk begins at this instant. None if some month would have no such boundary.
    pub fn starting_at(self, instant: i64) -> Option<Self> {
        if self.chunk_at(instant)?.start == instant || self.granularity == Granularity::All {
            return Some(self);
        }
        let local = DateTime::from_timestamp_millis(instant)?.with_timezone(&self.zone).naive_local();
        let origin = local - self.granularity.floor(local)?;
        // Past February, a count of days is another date in leap years.
        let days = if self.granularity == Granularity::Year { 59 } else { 28 };
        (origin.num_days() < days && origin.subsec_nanos() == 0).then_some(Self { origin, ..self })
    }

    /// The chunks that overlap a span, in order.
    pub fn within(self, span: Interval) -> impl Iterator<Item = Interval> {
        let next = move |chunk: &Interval| (chunk.end < span.end).then(|| self.chunk_at(chunk.end)).flatten();
        std::iter::successors(self.chunk_at(span.start).filter(|_| span.start < span.end), next)
    }

    /// The chunks that make up the interval a user typed.
    pub fn chunks(self, text: &str) -> Result<Vec<Interval>> {
        self.select(text, false)
    }

    /// The same for a command that only looks, which may name part of a chunk.
    pub fn chunks_around(self, text: &str) -> Result<Vec<Interval>> {
        self.select(text, true)
    }

    fn select(self, text: &str, may_cut: bool) -> Result<Vec<Interval>> {
        if self.granularity == Granularity::All {
            let is_all = text.trim().eq_ignore_ascii_case("all") || text == Interval::ETERNITY.to_string();
            let refusal = || Error::usage("with `granularity = \"all\"` there is one chunk: use --interval all");
            return is_all.then(|| vec![Interval::ETERNITY]).ok_or_else(refusal);
        }
        let interval = self.parse(text).map_err(|error| error.context(format!("--interval `{text}`")))?;
        let chunk_at = |instant| self.chunk_at(instant).ok_or_else(out_of_range);
        let aligned = Interval { start: chunk_at(interval.start)?.start, end: chunk_at(interval.end - 1)?.end };
        if aligned != interval && !may_cut {
            return Err(Error::usage(format!(
                "--interval `{text}` cuts a chunk, and Druid replaces only whole chunks: use --interval {aligned}"
            )));
        }
        let chunks: Vec<Interval> = self.within(interval).take(MAX_CHUNKS + 1).collect();
        if chunks.len() > MAX_CHUNKS {
            return Err(Error::usage(format!("--interval `{text}` has more than {MAX_CHUNKS} chunks: split it")));
        }
        Ok(chunks)
    }

    /// The chunk that holds an instant. An hour that the clocks repeat is a chunk of its own.
    pub fn chunk_at(self, instant: i64) -> Option<Interval> {
        if self.granularity == Granularity::All {
            return Some(Interval::ETERNITY);
        }
        let zone = if self.granularity == Granularity::Minute { Tz::UTC } else { self.zone };
        let floor = self
            .granularity
            .floor(DateTime::from_timestamp_millis(instant)?.with_timezone(&zone).naive_local() - self.origin)?;
        let mut boundaries = Vec::new();
        for step in -2..=2 {
            let local = self.granularity.period().shift(floor, step)? + self.origin;
            boundaries.push(first_instant(zone, local)?.timestamp_millis());
            if self.granularity == Granularity::Hour {
                boundaries.extend(zone.from_local_datetime(&local).latest().map(|again| again.timestamp_millis()));
            }
        }
        let start = boundaries.iter().copied().filter(|&boundary| boundary <= instant).max()?;
        let end = boundaries.iter().copied().filter(|&boundary| boundary > instant).min()?;
        Some(Interval { start, end })
    }

    fn parse(self, text: &str) -> Result<Interval> {
        let unreadable =
            || Error::usage("write START/END, START/PT3H, or one unit such as 2026-03-01T10 or 2026-03-01");
        let (start, end) = text.split_once('/').map_or((text, None), |(start, end)| (start, Some(end)));
        // A day that is written without its hour begins when the job's days do.
        let read = |text: &str| {
            let written = Written::parse(text).ok_or_else(unreadable)?;
            let is_coarse = self.granularity.floor(written.local) == Some(written.local)
                && unit(written.precision) >= self.granularity.period();
            Ok::<_, Error>(if is_coarse && written.offset.is_none() {
                Written { local: written.local + self.origin, ..written }
            } else {
                written
            })
        };
        let start = read(start)?;
        let end = match end {
            None => self.after(start, unit(start.precision))?,
            Some(end) => match Period::parse(end) {
                Some(period) => self.after(start, period)?,
                None => self.instant(read(end)?)?,
            },
        };
        let interval = Interval { start: self.instant(start)?, end };
        if interval.length() <= 0 {
            return Err(Error::usage("the end must be after the start"));
        }
        let year = |instant| DateTime::from_timestamp_millis(instant).map(|instant| instant.year());
        if year(interval.start) < Some(1) || year(interval.end).is_none_or(|year| year > 9999) {
            return Err(out_of_range());
        }
        Ok(interval)
    }

    fn after(self, start: Written, period: Period) -> Result<i64> {
        let local = Period { seconds: 0, ..period }.shift(start.local, 1).ok_or_else(out_of_range)?;
        Ok(self.instant(Written { local, ..start })? + period.seconds * 1000)
    }

    pub fn instant(self, written: Written) -> Result<i64> {
        let Written { local, offset, precision } = written;
        match offset {
            Some(offset) => Ok((local - offset).and_utc().timestamp_millis()),
            None if precision <= Precision::Day => {
                first_instant(self.zone, local).map(|instant| instant.timestamp_millis()).ok_or_else(out_of_range)
            }
            None => sole_instant(self.zone, local)
                .map(|instant| instant.timestamp_millis())
                .map_err(|why| Error::usage(format!("{local}: {why}; add an offset, such as +01:00"))),
        }
    }
}

pub fn too_many_chunks() -> Error {
    Error::data(format!("the rows span more than {MAX_CHUNKS} chunks, which is the most that a run takes"))
        .note("Check the time column, or use a coarser granularity.")
}

fn out_of_range() -> Error {
    Error::usage("times must lie in the years 1 to 9999")
}

fn unit(precision: Precision) -> Period {
    match precision {
        Precision::Year => Granularity::Year.period(),
        Precision::Month => Granularity::Month.period(),
        Precision::Day => Granularity::Day.period(),
        Precision::Hour => Granularity::Hour.period(),
        Precision::Minute => Granularity::Minute.period(),
        Precision::Second => Period { seconds: 1, ..Period::default() },
    }
}

/// The first instant at which the zone's clocks show `local` or have jumped past it.
pub fn first_instant(zone: Tz, local: NaiveDateTime) -> Option<DateTime<Tz>> {
    zone.from_local_datetime(&local).earliest().or_else(|| GapInfo::new(&local, &zone)?.end)
}

/// The one instant at which the zone's clocks show `local`, or why there is none.
pub fn sole_instant(zone: Tz, local: NaiveDateTime) -> Result<DateTime<Tz>, &'static str> {
    match zone.from_local_datetime(&local) {
        MappedLocalTime::Single(instant) => Ok(instant),
        MappedLocalTime::Ambiguous(..) => Err("it is ambiguous in the job's zone, where the clocks went back"),
        MappedLocalTime::None => Err("it was skipped in the job's zone, where the clocks went forward"),
    }
}

#[cfg(test)]
mod tests {
    use super::Granularity::*;
    use super::*;

    fn chunks(granularity: Granularity, zone: &str, text: &str) -> Result<Vec<Interval>> {
        Calendar::new(granularity, zone.parse().unwrap()).chunks(text)
    }

    #[test]
    fn every_form_names_the_same_hour() {
        for text in [
            "2026-03-01T19",
            "2026-03-01T10Z",
            "2026-03-01T19/PT1H",
            "2026-03-01 19:00/2026-03-01 20:00",
            "2026-03-01 10:00:00+00:00/2026-03-01T11:00:00.000Z",
        ] {
            let chunks = chunks(Hour, "Asia/Seoul", text).unwrap();
            assert_eq!(chunks.len(), 1);
            assert_eq!(chunks[0].to_string(), "2026-03-01T10:00:00.000Z/2026-03-01T11:00:00.000Z");
        }
    }

    #[test]
    fn a_cut_chunk_is_refused_with_the_aligned_interval() {
        let error = chunks(Day, "UTC", "2026-03-01T09").unwrap_err();
        assert!(error.message.ends_with("2026-03-01T00:00:00.000Z/2026-03-02T00:00:00.000Z"), "{error}");
    }

    #[test]
    fn local_days_last_23_or_25_hours() {
        assert_eq!(chunks(Hour, "Europe/Berlin", "2026-03-29").unwrap().len(), 23);
        assert_eq!(chunks(Hour, "Europe/Berlin", "2026-10-25").unwrap().len(), 25);
        assert_eq!(chunks(Minute, "Europe/Berlin", "2026-10-25").unwrap().len(), 25 * 60);
        assert_eq!(chunks(SixHour, "Europe/Berlin", "2026-10-25").unwrap()[0].length(), 7 * 3_600_000);
        assert_eq!(chunks(Day, "America/Sao_Paulo", "2018-11-04").unwrap()[0].length(), 23 * 3_600_000);
    }

    #[test]
    fn chunks_tile_a_year_in_awkward_zones() {
        for zone in ["Australia/Lord_Howe", "Antarctica/Troll", "Asia/Kathmandu", "America/Havana"] {
            for granularity in [Hour, SixHour, Day, Month] {
                let chunks = chunks(granularity, zone, "2026").unwrap();
                assert!(chunks.windows(2).all(|pair| pair[0].end == pair[1].start), "{zone} {granularity:?}");
            }
        }
    }

    #[test]
    fn bad_intervals_say_why() {
        for (text, why) in [
            ("2026-10-25T02", "ambiguous"),
            ("2026-03-29T02", "skipped"),
            ("2026-03-02/2026-03-01", "after the start"),
            ("yesterday", "START/END"),
            ("2020/2030", "more than 20000 chunks"),
            ("2026/P99999Y", "years 1 to 9999"),
        ] {
            let error = chunks(Hour, "Europe/Berlin", text).unwrap_err();
            assert!(error.message.contains(why), "{error}");
        }
    }
}
