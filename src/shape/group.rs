//! One row for each group. Polars computes the metrics' arguments, and each reader adds them up in a table of its own.
//!
//! A table that outgrows its memory is sorted and spilled, and the runs are merged at the end. Each value of a distinct
//! count is an entry of its own, just after its group's, so no group is ever too large.

use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use super::aggregate::{Aggregate, each_value};
use super::interner::Interner;
use crate::error::{Error, Result};
use crate::interval::{Calendar, Chunks, Granularity};
use crate::job::{Function, Group, Job};
use crate::schema::Schema;
use crate::spill::Sorter;
use crate::spill::entry::{self, Entry};
use crate::threads::{self, Queue};
use crate::transform::key::Encoder;
use crate::transform::{Cell, Flow, Pinner, Sink, Stored, StoredColumn, Window};

const DAY_MILLIS: i64 = 86_400_000;
/// Enough rows to repay planning the query.
const BATCH_ROWS: usize = 32 << 10;
const RUN_BYTES: usize = 4 << 20;
/// A key starts with a hash of the rest, which sorts quickly and shares groups out among threads, and with the time.
const HASH_BYTES: usize = 8;
const TIME_BYTES: usize = 8;

pub fn group<'a>(job: &'a Job, group: &'a Group, rows: Flow, memory: usize) -> Result<Flow<'a>> {
    let sorters: Vec<Sorter> = (0..threads::count()).map(|_| Sorter::new(memory / 2 / threads::count())).collect();
    let (rows_in, table_bytes) = (AtomicU64::new(0), memory / 4 / rows.threads);
    rows.drain(|pour| {
        let mut table = Table::new(job, group, &sorters, table_bytes);
        pour(&mut |stored| {
            rows_in.fetch_add(stored.rows() as u64, Ordering::Relaxed);
            table.push(stored)
        })?;
        table.add_waiting()?;
        table.spill()
    })?;

    Ok(Flow::new(sorters.len(), move |drain| {
        let (threads, sorters, rows_out) = (sorters.len(), Queue::new(sorters), AtomicU64::new(0));
        threads::on_each(threads, || {
            drain(&mut |sink| {
                while let Some(sorter) = sorters.next() {
                    rows_out.fetch_add(emit(job, group, &sorter, sink)?, Ordering::Relaxed);
                }
                Ok(())
            })
        })?;
        match (rows_in.into_inner(), rows_out.into_inner()) {
            (rows_in, rows_out) if rows_in == rows_out => Ok(()),
            (rows_in, rows_out) => Err(Error::bug(format!("{rows_in} rows went in, and the groups count {rows_out}"))),
        }
    }))
}

struct Table<'a> {
    job: &'a Job,
    group: &'a Group,
    sorters: &'a [Sorter],
    room: usize,
    by: Encoder,
    /// Buckets are counted from the starts of these.
    outer: Chunks,
    waiting: Vec<Stored>,
    keys: Interner,
    /// For each group, its rows and then each metric.
    aggregates: Vec<Aggregate>,
    /// A group's number, a metric's number, and a value.
    distinct: Interner,
    held_bytes: usize,
}

impl<'a> Table<'a> {
    fn new(job: &'a Job, group: &'a Group, sorters: &'a [Sorter], room: usize) -> Self {
        let is_long = job.calendar.granularity.period().months > 0 && group.every.is_some();
        let origin = chrono::TimeDelta::milliseconds(job.calendar.origin.num_milliseconds() % DAY_MILLIS);
        let outer =
            if is_long { Calendar { granularity: Granularity::Day, origin, ..job.calendar } } else { job.calendar };
        Self {
            job,
            group,
            sorters,
            room,
            by: Encoder::key(&job.pinned, &group.by),
            outer: Chunks::new(outer),
            waiting: Vec::new(),
            keys: Interner::default(),
            aggregates: Vec::new(),
            distinct: Interner::default(),
            held_bytes: 0,
        }
    }

    fn push(&mut self, stored: Stored) -> Result<()> {
        self.waiting.push(stored);
        let (rows, bytes) =
            self.waiting.iter().fold((0, 0), |(rows, bytes), one| (rows + one.rows(), bytes + one.bytes()));
        if rows >= BATCH_ROWS || bytes >= self.room / 4 || self.waiting.len() >= 256 {
            self.add_waiting()
        } else {
            Ok(())
        }
    }

    fn add_waiting(&mut self) -> Result<()> {
        let (waiting, width) = (std::mem::take(&mut self.waiting), 1 + self.group.metrics.len());
        let (mut groups, mut key) = (Vec::new(), Vec::new());
        for stored in &waiting {
            for (row, &time) in stored.times().iter().enumerate() {
                key.clear();
                key.extend(self.bucket(time).to_be_bytes());
                self.by.write(stored, row, &mut key);
                groups.push(self.keys.number(&key));
            }
        }
        self.aggregates.resize(self.keys.count() * width, Aggregate::default());
        groups.iter().for_each(|group| self.aggregates[group * width].count += 1);

        if let Some((query, used)) = self.group.arguments.as_ref().filter(|_| !groups.is_empty()) {
            let frame = Stored::frame(&waiting, &self.job.pinned, used)?;
            let arguments = query.run(vec![frame]).map_err(|error| error.context("[group]"))?;
            for (number, metric) in self.group.metrics.iter().enumerate() {
                let Some((position, pinned)) = metric.argument else { continue };
                let added = each_value(&arguments.columns()[position], pinned, |row, value| {
                    if metric.function == Function::CountDistinct {
                        key.clear();
                        key.extend([groups[row], number].map(|number| (number as u32).to_le_bytes()).as_flattened());
                        value.write(&mut key);
                        self.distinct.number(&key);
                    } else {
                        self.held_bytes +=
                            self.aggregates[groups[row] * width + 1 + number].add(metric.function, value)?;
                    }
                    Ok(())
                });
                added.map_err(|error| error.context(format!("metric `{}`", metric.column.name)))?;
            }
        }
        let bytes = self.keys.memory() + self.distinct.memory() + self.held_bytes + size_of_val(&self.aggregates[..]);
        if bytes > self.room { self.spill() } else { Ok(()) }
    }

    #[inline]
    fn bucket(&mut self, time: i64) -> i64 {
        let start = self.outer.of(time).start;
        match self.group.every {
            Some(every) if every < DAY_MILLIS => time - (time - start) % every,
            None if self.job.calendar.granularity == Granularity::All => 0,
            _ => start,
        }
    }

    fn spill(&mut self) -> Result<()> {
        let (keys, distinct) = (std::mem::take(&mut self.keys), std::mem::take(&mut self.distinct));
        let (mut runs, mut key) = (vec![Vec::new(); self.sorters.len()], Vec::new());
        let mut put = |group: &[u8], suffix: &[u8], value: &[u8]| {
            let hash = xxh3_64(group);
            key.clear();
            [&hash.to_be_bytes(), group, suffix].iter().for_each(|bytes| key.extend_from_slice(bytes));
            let share = hash as usize % runs.len();
            entry::put(&mut runs[share], &key, value);
            if runs[share].len() >= RUN_BYTES.min(self.room / 8) {
                self.sorters[share].add(&std::mem::take(&mut runs[share]))?;
            }
            Ok::<_, Error>(())
        };
        for (number, aggregates) in
            std::mem::take(&mut self.aggregates).chunks(1 + self.group.metrics.len()).enumerate()
        {
            put(keys.get(number), &[], &postcard::to_allocvec(aggregates).map_err(Error::bug)?)?;
        }
        for number in 0..distinct.count() {
            let (group, suffix) = distinct.get(number).split_first_chunk().expect("it starts with a group");
            put(keys.get(u32::from_le_bytes(*group) as usize), suffix, &[])?;
        }
        self.held_bytes = 0;
        runs.iter().zip(self.sorters).try_for_each(|(run, sorter)| sorter.add(run))
    }
}

/// Gives a sorter's groups to a sink, and says how many rows they count.
fn emit(job: &Job, group: &Group, sorter: &Sorter, sink: Sink) -> Result<u64> {
    let (mut done, mut rows) = (Vec::<(Vec<u8>, Vec<Aggregate>)>::new(), 0);
    sorter.groups(|key, entries| {
        if let Some((own, aggregates)) = done.last_mut()
            && let Some(number) = key.strip_prefix(&own[..]).and_then(<[u8]>::first_chunk)
        {
            aggregates[1 + u32::from_le_bytes(*number) as usize].count += 1;
            return Ok(());
        }
        if done.len() == Pinner::FRAME_ROWS {
            sink(rows_of(job, group, &std::mem::take(&mut done))?)?;
        }
        let mut totals = vec![Aggregate::default(); 1 + group.metrics.len()];
        for Entry { value, .. } in Entry::all(entries) {
            let functions = [Function::Count].into_iter().chain(group.metrics.iter().map(|metric| metric.function));
            let aggregates: Vec<Aggregate> = postcard::from_bytes(value).map_err(Error::bug)?;
            for ((total, more), function) in totals.iter_mut().zip(aggregates).zip(functions) {
                total.absorb(function, more)?;
            }
        }
        rows += totals[0].count;
        done.push((key.to_vec(), totals));
        Ok(())
    })?;
    sink(rows_of(job, group, &done)?).map(|()| rows)
}

fn rows_of(job: &Job, group: &Group, groups: &[(Vec<u8>, Vec<Aggregate>)]) -> Result<Stored> {
    let (by, time_fields) =
        (Encoder::key(&job.pinned, &group.by), if job.pinned.has_time { job.pinned.fields_of(0).len() } else { 1 });
    let time = |(key, _): &(Vec<u8>, _)| {
        key[HASH_BYTES..].first_chunk().map_or(Cell::Null, |time| Cell::Long(i64::from_be_bytes(*time)))
    };
    let fields = group.schema.fields();
    let mut columns = vec![StoredColumn::from_cells(fields[0].kind, groups.iter().map(time))];
    columns.extend(fields[1..time_fields].iter().map(|micros| StoredColumn::nulls(micros.kind, groups.len())));
    columns.extend(by.columns(job.pinned.fields(), groups.iter().map(|(key, _)| &key[HASH_BYTES + TIME_BYTES..])));
    if group.metrics.is_empty() {
        return Ok(Stored { columns });
    }

    let metrics = Schema::timeless(group.metrics.iter().map(|metric| metric.column.clone()).collect(), job.pinned.zone);
    let mut pinner = Pinner::new(&metrics, Window::All);
    pinner.describe_rows("the metrics of a group".to_owned());
    pinner.admit_unseen(groups.len());
    for (number, metric) in group.metrics.iter().enumerate() {
        let position = if metric.argument.is_some() { 1 + number } else { 0 };
        pinner.extend(number, groups.iter().map(|(_, aggregates)| aggregates[position].value(metric)));
    }
    columns.extend(Stored::new(&metrics, &pinner.take_frame()?, None)?.columns.split_off(1));
    Ok(Stored { columns })
}
