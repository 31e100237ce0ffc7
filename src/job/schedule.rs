//! The `[schedule]` table of a job, and what it makes due.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::Mode;
use super::toml_file::TomlFile;
use crate::error::Result;
use crate::interval::{Calendar, Granularity, Interval, Written};

const MAX_LOOKBACK: usize = 10_000;
/// Ten years of minutes. Working out what is due takes a step for each chunk.
const MAX_SCHEDULED_CHUNKS: usize = 5_300_000;

#[derive(Debug, Clone)]
pub struct Schedule {
    pub rhythm: Rhythm,
    /// How old the newest data may get before the service says so.
    pub stale_after: Duration,
}

#[derive(Debug, Clone, Copy)]
pub enum Rhythm {
    /// The whole job runs this often.
    Every(Duration),
    Chunks(Timetable),
}

/// Times are in epoch milliseconds.
#[derive(Debug, Clone, Copy)]
pub struct Timetable {
    pub calendar: Calendar,
    /// The data to load.
    pub span: Interval,
    pub delay: i64,
    lookback: usize,
    catchup: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleTable {
    #[schemars(with = "Option<String>")]
    start: Option<Spanned<toml::Value>>,
    #[schemars(with = "Option<String>")]
    end: Option<Spanned<toml::Value>>,
    #[schemars(with = "Option<String>")]
    delay: Option<Spanned<String>>,
    lookback: Option<usize>,
    catchup: Option<bool>,
    #[schemars(with = "Option<String>")]
    every: Option<Spanned<String>>,
    #[schemars(with = "Option<String>")]
    stale_after: Option<Spanned<String>>,
}

impl Schedule {
    /// A `start` off the boundary moves the calendar's origin.
    pub(super) fn new(
        file: &TomlFile,
        written: Spanned<ScheduleTable>,
        mode: Mode,
        calendar: &mut Calendar,
    ) -> Result<Self> {
        let (span, ScheduleTable { start, end, delay, lookback, catchup, every, stale_after }) =
            (written.span(), written.into_inner());
        let refuse = |why: &str| file.error(span.clone(), why);
        let duration = |text: &Option<Spanned<String>>| {
            text.as_ref().map(|text| file.duration(text.get_ref(), text.span())).transpose()
        };
        let stale_after = duration(&stale_after)?;
        if mode != Mode::Replace || calendar.granularity == Granularity::All {
            let has_more =
                start.is_some() || end.is_some() || delay.is_some() || lookback.is_some() || catchup.is_some();
            let every = duration(&every)?.filter(|every| !has_more && every.as_millis() > 0);
            let every = every.ok_or_else(|| {
                refuse("this job runs as a whole, so its schedule is only `every`, such as \"5m\", and `stale_after`")
            })?;
            return Ok(Self {
                rhythm: Rhythm::Every(every),
                stale_after: stale_after.unwrap_or((3 * every).max(Duration::from_mins(15))),
            });
        }

        let instant = |value: &Spanned<toml::Value>| {
            let text = value.get_ref().as_str().map_or_else(|| value.get_ref().to_string(), str::to_owned);
            let written = Written::parse(&text)
                .ok_or_else(|| file.error(value.span(), "write a time such as \"2026-03-01T00:00\""))?;
            let instant = calendar.instant(written).map_err(|error| file.error(value.span(), error))?;
            Interval::ALL
                .holds(instant)
                .then_some(instant)
                .ok_or_else(|| file.error(value.span(), "it must lie in the years 1 to 9999"))
        };
        let start = start.filter(|_| every.is_none()).ok_or_else(|| {
            refuse("chunks fall due as they end: give `start`, the first data to load, and no `every`")
        })?;
        let span = Interval { start: instant(&start)?, end: end.as_ref().map_or(Ok(Interval::ALL.end), instant)? };
        *calendar = calendar
            .starting_at(span.start)
            .ok_or_else(|| refuse("not every chunk could begin as `start` does: use an earlier day"))?;
        let boundary = |instant| calendar.chunk_at(instant).filter(|chunk| chunk.start == instant);
        let first =
            boundary(span.start).filter(|_| end.is_none() || (span.length() > 0 && boundary(span.end).is_some()));
        let first = first.ok_or_else(|| refuse("`end` must be a whole number of chunks after `start`"))?;
        if (chrono::Utc::now().timestamp_millis().min(span.end) - span.start) / first.length()
            > MAX_SCHEDULED_CHUNKS as i64
            || lookback > Some(MAX_LOOKBACK)
        {
            return Err(refuse(&format!(
                "a schedule may reach back {MAX_SCHEDULED_CHUNKS} chunks, with a `lookback` of up to {MAX_LOOKBACK}"
            )));
        }
        let delay = duration(&delay)?.unwrap_or(Duration::from_mins(5));
        let timetable = Timetable {
            calendar: *calendar,
            span,
            delay: delay.as_millis() as i64,
            lookback: lookback.unwrap_or(1),
            catchup: catchup.unwrap_or(true),
        };
        let usual = delay + Duration::from_millis(first.length() as u64) * 2;
        Ok(Self { rhythm: Rhythm::Chunks(timetable), stale_after: stale_after.unwrap_or(usual) })
    }

    pub fn timetable(&self) -> Option<Timetable> {
        if let Rhythm::Chunks(timetable) = self.rhythm { Some(timetable) } else { None }
    }

    /// When something next falls due.
    pub fn next(&self, now: i64) -> i64 {
        match self.rhythm {
            Rhythm::Every(every) => now - now.rem_euclid(every.as_millis() as i64) + every.as_millis() as i64,
            Rhythm::Chunks(Timetable { calendar, delay, .. }) => {
                calendar.chunk_at(now - delay).map_or(Interval::ALL.end, |open| open.end + delay)
            }
        }
    }
}

impl Timetable {
    /// Chunks that end by this time are complete, and their delay has passed.
    pub fn horizon(self, now: i64) -> i64 {
        self.calendar.chunk_at(now - self.delay).map_or(self.span.start, |open| open.start)
    }

    /// The scheduled time that is complete. It may be empty.
    pub fn complete(self, now: i64) -> Interval {
        Interval { end: self.span.end.min(self.horizon(now)).max(self.span.start), ..self.span }
    }

    /// The chunks to load, in order. `read_at` says when a chunk was last read with success, if it ever was.
    pub fn due(self, now: i64, read_at: impl Fn(Interval) -> Option<i64>) -> Vec<Interval> {
        let (complete, horizon) = (self.complete(now), self.horizon(now));
        let earlier =
            std::iter::successors(Some(complete.end), |&start| Some(self.calendar.chunk_at(start - 1)?.start));
        let start = if self.catchup {
            complete.start
        } else {
            earlier.take(self.lookback + 2).last().unwrap_or_default().max(complete.start)
        };
        let mut chunks: Vec<Interval> = self.calendar.within(Interval { start, ..complete }).collect();
        let scheduled = chunks.len();
        // Past `end`, the last chunks are still read again when the next ones would have been due.
        chunks.extend(self.calendar.within(Interval { start: complete.end, end: horizon }).take(self.lookback));
        let is_due = |&position: &usize| match read_at(chunks[position]) {
            Some(read_at) => read_at < chunks[(position + self.lookback).min(chunks.len() - 1)].end + self.delay,
            None => self.catchup || position + 1 == scheduled,
        };
        (0..scheduled).filter(is_due).map(|position| chunks[position]).collect()
    }
}
