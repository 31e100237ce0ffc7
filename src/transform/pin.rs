//! Pins a source's values into typed frames. Every source comes through here.

use std::collections::BTreeMap;
use std::mem::take;

use polars_arrow::array::Utf8ViewArray;
use polars_core::prelude::DataFrame;

use super::column::Builder;
use super::judge::{Judge, complaint, show};
use super::{Invalid, Scalar, number, time};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::schema::{Op, Schema, Type};

pub const LONGEST_DAY: i64 = 25 * 3_600_000;
const NOT_AN_OP: Invalid = "it must be I, U or D";

/// The time that a read is for, and what a row outside it means.
#[derive(Debug, Clone, Copy)]
pub enum Window {
    /// Such rows are none of this run's business.
    Filter(Interval),
    /// The query was given the bounds, so such a row shows that it is wrong.
    Promised(Interval),
    /// Every row is wanted.
    All,
    /// The first column is `changed_at`, and the time is second. Rows that changed before this are not wanted.
    Since(i64),
}

/// What was counted rather than loaded.
#[derive(Debug, Default)]
pub struct Tally {
    pub without_time: u64,
    /// Invalid values that became null, by column.
    pub nulled: BTreeMap<String, u64>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.without_time += other.without_time;
        other.nulled.into_iter().for_each(|(name, count)| *self.nulled.entry(name).or_default() += count);
    }
}

/// A source offers each row's time to [`Self::admit`], then gives [`Self::extend`] the admitted rows' other values.
pub struct Pinner<'a> {
    schema: &'a Schema,
    window: Window,
    builders: Vec<Builder>,
    /// For each row of the frame, its number in the read.
    numbers: Vec<u64>,
    offered: u64,
    /// What those numbers count, with `#` for the number.
    place: String,
    /// The first row of the frame that fails the run, and why. It is reported once the rest of the row is known.
    fault: Option<(usize, String)>,
    tally: Tally,
    is_time_unread: bool,
}

impl<'a> Pinner<'a> {
    /// Frames of this many rows stay in the processor's cache.
    pub const FRAME_ROWS: usize = 2048;
    pub const FRAME_BYTES: usize = 4 << 20;
    const VALUE_BYTES: usize = 64 << 20;

    pub fn new(schema: &'a Schema, window: Window) -> Self {
        let builders = schema.columns.iter().map(|column| Builder::new(column.pinned, 0)).collect();
        Self {
            schema,
            window,
            builders,
            numbers: Vec::new(),
            offered: 0,
            place: "row # of the read".to_owned(),
            fault: None,
            tally: Tally::default(),
            is_time_unread: false,
        }
    }

    pub fn schema(&self) -> &'a Schema {
        self.schema
    }

    /// Says what row numbers count in messages, with `#` for the number.
    pub fn describe_rows(&mut self, place: String) {
        self.place = place;
    }

    /// Gives the next row this number.
    pub fn number_next(&mut self, number: u64) {
        self.offered = number - 1;
    }

    /// The number of the frame's first row.
    pub fn first_number(&self) -> u64 {
        self.numbers.first().copied().unwrap_or_default()
    }

    pub fn rows(&self) -> usize {
        self.numbers.len()
    }

    /// Takes a row's time, and says whether the row belongs in the frame.
    #[inline(always)]
    pub fn admit(&mut self, value: &Scalar) -> bool {
        // Nearly every row is of this kind.
        if let (
            &Scalar::Instant(micros) | &Scalar::Local(micros),
            Window::Filter(window) | Window::Promised(window),
            Builder::Long(times),
        ) = (value, self.window, &mut self.builders[0])
            && self.schema.has_time
            && (self.schema.zone == chrono_tz::UTC || matches!(value, Scalar::Instant(_)))
            && window.within(Interval::ALL).holds(micros.div_euclid(1000))
        {
            times.push(Some(micros));
            self.offered += 1;
            self.numbers.push(self.offered);
            return true;
        }
        self.judge_time(value)
    }

    fn judge_time(&mut self, value: &Scalar) -> bool {
        if !self.schema.has_time && !matches!(self.window, Window::Since(_)) {
            self.admit_unseen(1);
            self.extend(0, std::iter::once(value.clone()));
            return true;
        }
        self.offered += 1;
        let (column, zone) = (&self.schema.columns[0], self.schema.zone);
        let pinned = match value {
            Scalar::Null => Err("every row needs one"),
            Scalar::Unusable { why, .. } => Err(*why),
            _ if column.pinned == Type::Date => time::date_of(value, column.format.as_ref(), zone)
                .map(|days| (i64::from(days), time::midnight(days, zone).unwrap_or(i64::MAX))),
            _ => time::instant_of(value, column.format.as_ref(), zone).map(|micros| (micros, micros.div_euclid(1000))),
        };
        match (pinned, self.window) {
            (Ok((_, millis)), Window::Filter(window) | Window::Promised(window)) if window.holds(millis) => {}
            // A change that is stamped with only its day may have come at any time of that day.
            (Ok((_, millis)), Window::Since(since))
                if millis < since
                    && (millis + LONGEST_DAY < since
                        || time::date_of(value, column.format.as_ref(), zone).is_err()) =>
            {
                return false;
            }
            (Ok(_), Window::All | Window::Since(_)) => {}
            // It may be a delete, which is known once the row is whole.
            (Err(_), Window::All) if *value == Scalar::Null => {}
            (Ok(_), Window::Filter(_)) => return false,
            (Err(_), Window::Filter(_)) if *value == Scalar::Null => {
                self.tally.without_time += 1;
                return false;
            }
            (Err(_), Window::Filter(window))
                if time::is_doubtful_elsewhere(value, column.format.as_ref(), zone, window) =>
            {
                return false;
            }
            (Err(_), Window::Since(start))
                if time::is_doubtful_elsewhere(
                    value,
                    column.format.as_ref(),
                    zone,
                    Interval { start, ..Interval::ALL },
                ) =>
            {
                return false;
            }
            (Ok(_), Window::Promised(window)) => self.refuse_time(format!(
                "the query returned a row outside {window}: `{}` is {value}\n\
                 Keep a query to `>= {{{{start}}}}` and `< {{{{end}}}}`, and a transform to the times of its inputs",
                column.name
            )),
            (Err(why), _) => self.refuse_time(complaint(column, value, why)),
        }
        let pinned = pinned.ok().map(|(pinned, _)| pinned);
        match &mut self.builders[0] {
            Builder::Long(micros) => micros.push(pinned),
            Builder::Date(days) => days.push(pinned.map(|days| days as i32)),
            _ => unreachable!("the time column is a timestamp or a date"),
        }
        self.numbers.push(self.offered);
        true
    }

    /// Counts in rows that have no time. Every column is then given to [`Self::extend`].
    pub fn admit_unseen(&mut self, rows: usize) {
        self.numbers.extend((1..=rows as u64).map(|row| self.offered + row));
        self.offered += rows as u64;
    }

    /// Counts in rows whose own times were not read, under one that stands for them all.
    pub fn admit_at(&mut self, millis: i64, rows: usize) {
        self.admit_unseen(rows);
        self.extend(0, std::iter::repeat_n(Scalar::Instant(millis * 1000), rows));
        self.is_time_unread = true;
    }

    #[cold]
    fn refuse_time(&mut self, message: String) {
        self.fault.get_or_insert((self.numbers.len(), message));
    }

    /// Appends values to a column other than the time.
    #[inline]
    pub fn extend<'v>(&mut self, column: usize, values: impl Iterator<Item = Scalar<'v>>) {
        let (builder, column, zone) = (&mut self.builders[column], &self.schema.columns[column], self.schema.zone);
        let format = column.format.as_ref();
        let mut judge = Judge { column, row: builder.rows(), fault: &mut self.fault, tally: &mut self.tally };
        match (builder, column.pinned) {
            (Builder::String(out), _) => values.for_each(|value| match value {
                Scalar::Text(text) => out.push(judge.pin(&value, |_| {
                    Some(text).filter(|text| text.len() <= Self::VALUE_BYTES).ok_or("it is over 64 MiB")
                })),
                _ => out.push(judge.pin(&value, |value| Ok(value.to_string())).as_deref()),
            }),
            (Builder::Long(out), Type::Timestamp) => {
                values.for_each(|value| out.push(judge.pin(&value, |value| time::instant_of(value, format, zone))));
            }
            (Builder::Long(out), Type::Op) => values.for_each(|value| {
                let op = if let Scalar::Text(text) = value { Op::parse(text) } else { None };
                let value =
                    if value == Scalar::Null { Scalar::Unusable { shown: "null", why: NOT_AN_OP } } else { value };
                out.push(judge.pin(&value, |_| op.map(|op| op as i64).ok_or(NOT_AN_OP)));
            }),
            (Builder::Long(out), _) => values.for_each(|value| out.push(judge.pin(&value, number::long))),
            (Builder::Double(out), _) => {
                values.for_each(|value| out.push(judge.pin(&value, |value| number::double(value, column.round))));
            }
            (Builder::Boolean(out), _) => values.for_each(|value| out.push(judge.pin(&value, Scalar::boolean))),
            (Builder::Decimal(out), Type::Decimal { precision, scale, form }) => values.for_each(|value| {
                out.push(judge.pin(&value, |value| number::decimal(value, precision, scale, form, column.round)));
            }),
            (Builder::Decimal(_) | Builder::Borrowed(_), _) => unreachable!("a builder follows its column's type"),
            (Builder::Date(out), _) => {
                values.for_each(|value| out.push(judge.pin(&value, |value| time::date_of(value, format, zone))));
            }
        }
    }

    /// A quicker [`Self::extend`] for bytes that should be UTF-8.
    pub fn extend_text(&mut self, column: usize, texts: &[Option<&[u8]>]) {
        let is_done =
            if let Builder::String(strings) = &mut self.builders[column] { strings.extend_short(texts) } else { false };
        if !is_done {
            self.extend(column, texts.iter().map(|text| text.map_or(Scalar::Null, Scalar::utf8)));
        }
    }

    /// A quicker [`Self::extend`] for strings that are in columns already. The frame must be taken next.
    pub fn extend_strings(&mut self, column: usize, strings: &Utf8ViewArray, rows: &[usize]) {
        match (&mut self.builders[column], rows) {
            (builder @ Builder::String(_), &[first, .., last])
                if last - first + 1 == rows.len()
                    && builder.rows() == 0
                    && strings.total_buffer_len() <= Self::VALUE_BYTES =>
            {
                *builder = Builder::Borrowed(strings.clone().sliced(first, rows.len()));
            }
            _ => self.extend(column, rows.iter().map(|&row| strings.get(row).map_or(Scalar::Null, Scalar::Text))),
        }
    }

    /// The rows pinned since the last frame.
    pub fn take_frame(&mut self) -> Result<DataFrame> {
        let numbers = take(&mut self.numbers);
        let skipped = usize::from(matches!(self.window, Window::Since(_)));
        let columns = self.builders.iter_mut().zip(&self.schema.columns).map(|(builder, column)| {
            std::mem::replace(builder, Builder::new(column.pinned, numbers.len())).finish(column)
        });
        let frame = DataFrame::new(numbers.len(), columns.collect::<Vec<_>>().split_off(skipped))?;
        let untimed = || {
            Some((
                self.first_untimed(&frame)?,
                complaint(
                    &self.schema.columns[skipped],
                    &Scalar::Null,
                    "every row needs one, unless it is an upsert's delete",
                ),
            ))
        };
        match self.fault.clone().or_else(untimed) {
            None => Ok(frame),
            Some((row, message)) => {
                let (cause, remedy) = message.split_once('\n').unwrap_or((&message, "Fix the value in the source"));
                let place = self.place.replacen('#', &numbers[row].to_string(), 1);
                Err(Error::data(format!(
                    "{cause}\nThis is {place}: {}\n{remedy}.",
                    show(&frame, usize::from(self.is_time_unread), row, self.schema)
                )))
            }
        }
    }

    fn first_untimed(&self, frame: &DataFrame) -> Option<usize> {
        let times = frame.columns().first().filter(|times| self.schema.has_time && times.has_nulls())?;
        let ops = self.schema.columns.last().filter(|column| column.pinned == Type::Op).and(frame.columns().last());
        let is_delete = |row| ops.and_then(|ops| ops.i64().ok()?.get(row)) == Some(Op::Delete as i64);
        times.is_null().iter().enumerate().position(|(row, is_null)| is_null == Some(true) && !is_delete(row))
    }

    pub fn into_tally(self) -> Tally {
        self.tally
    }
}
