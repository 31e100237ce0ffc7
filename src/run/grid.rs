//! Lays chunks out by the calendar, so that a missing or thin one stands out.

use chrono::{DateTime, Datelike, NaiveDateTime, NaiveTime};

use super::{ChunkStatus, State};
use crate::interval::{Calendar, Granularity, Interval, first_instant};

/// A chunk with less than this share of the usual rows is thin.
const THIN: f64 = 0.5;
/// With this many, a column has a usual count of its own, so that quiet nights are not thin.
const LEAST_TO_COMPARE: usize = 3;

#[derive(Default)]
pub struct Grid {
    pub columns: Vec<String>,
    /// Oldest first, each with its label.
    pub lines: Vec<(String, Vec<Option<Cell>>)>,
}

#[derive(Clone, Copy)]
pub struct Cell {
    /// Whole chunks.
    pub span: Interval,
    /// The worst of them.
    pub state: State,
    pub rows: u64,
    /// From 0 to 3, by its rows against the fullest cell's.
    pub shade: usize,
    pub is_thin: bool,
}

impl Grid {
    /// The last so many lines: days by hour, or for longer chunks months by day or years by month.
    pub fn new(calendar: Calendar, chunks: &[ChunkStatus], lines: usize) -> Self {
        let (line, unit, label, columns) = match calendar.granularity {
            Granularity::Minute | Granularity::Hour | Granularity::SixHour => {
                (Granularity::Day, Granularity::Hour, "%a %Y-%m-%d", 0..24)
            }
            Granularity::Day => (Granularity::Month, Granularity::Day, "%Y-%m", 1..32),
            Granularity::Month | Granularity::Year => (Granularity::Year, Granularity::Month, "%Y", 1..13),
            Granularity::All => {
                let line = ("all".to_owned(), vec![cell(calendar, chunks, Interval::ETERNITY)]);
                return Self { columns: vec![String::new()], lines: vec![line] }.shaded();
            }
        };
        let origin = if unit == Granularity::Hour {
            chrono::TimeDelta::seconds(calendar.origin.num_seconds() % 3600)
        } else {
            calendar.origin
        };
        let last = chunks.last().and_then(|last| DateTime::from_timestamp_millis(last.interval.end - 1));
        let Some(last) = last.map(|last| (last.with_timezone(&calendar.zone).naive_local() - origin).date()) else {
            return Self::default();
        };
        let last = match line {
            Granularity::Day => Some(last),
            Granularity::Month => last.with_day(1),
            _ => last.with_ordinal(1),
        };
        let instant = |local: NaiveDateTime| Some(first_instant(calendar.zone, local + origin)?.timestamp_millis());
        let lay_out = |back: i64| {
            let start = line.period().shift(last?.and_time(NaiveTime::MIN), -back)?;
            let end = line.period().shift(start, 1)?;
            let cell = |column: i64| {
                let from = unit.period().shift(start, column).filter(|&from| from < end)?;
                cell(calendar, chunks, Interval { start: instant(from)?, end: instant(unit.period().shift(from, 1)?)? })
            };
            (instant(end)? > chunks[0].interval.start)
                .then(|| (start.format(label).to_string(), (0..columns.len() as i64).map(cell).collect()))
        };
        let mut lines: Vec<_> = (0..lines as i64).map_while(lay_out).collect();
        lines.reverse();
        Self { columns: columns.map(|number| format!("{number:02}")).collect(), lines }.shaded()
    }

    fn shaded(mut self) -> Self {
        let loaded = |cell: &Option<Cell>| cell.filter(|cell| cell.state == State::Loaded).map(|cell| cell.rows);
        let median = |mut rows: Vec<u64>| {
            rows.sort_unstable();
            rows.get(rows.len() / 2).copied().filter(|_| rows.len() >= LEAST_TO_COMPARE)
        };
        let all: Vec<u64> = self.lines.iter().flat_map(|(_, cells)| cells).filter_map(loaded).collect();
        let (most, overall) = (all.iter().copied().max().unwrap_or_default().max(1), median(all));
        for column in 0..self.columns.len() {
            let usual = median(self.lines.iter().filter_map(|(_, cells)| loaded(&cells[column])).collect()).or(overall);
            for cell in self
                .lines
                .iter_mut()
                .filter_map(|(_, cells)| cells[column].as_mut())
                .filter(|cell| cell.state == State::Loaded)
            {
                cell.shade = (cell.rows * 4 / most).min(3) as usize;
                cell.is_thin = usual.is_some_and(|usual| (cell.rows as f64) < THIN * usual as f64);
            }
        }
        self
    }
}

/// None for an hour that the clocks skipped, and outside the chunks.
fn cell(calendar: Calendar, chunks: &[ChunkStatus], span: Interval) -> Option<Cell> {
    let first = chunks.partition_point(|chunk| chunk.interval.end <= span.start);
    let within = chunks[first..].iter().take_while(|chunk| span.length() > 0 && chunk.interval.start < span.end);
    Some(Cell {
        state: within.clone().map(|chunk| chunk.state).max()?,
        rows: within.map(|chunk| chunk.rows).sum(),
        span: Interval::span(calendar.within(span))?,
        shade: 0,
        is_thin: false,
    })
}
