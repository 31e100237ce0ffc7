//! One row for each group. Polars computes the metrics' arguments, and the readers take turns to add them to one table.
//!
//! A table that outgrows its memory is sorted and spilled, and the runs are merged at the end. Each value of a distinct
//! count is then an entry of its own, just after its group's, so no group is ever too large.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use polars_arrow::array::PrimitiveArray;
use xxhash_rust::xxh3::xxh3_64;

use super::aggregate::{Aggregate, Values};
use super::totals::{Finished, Totals};
use crate::error::{Error, Result};
use crate::interval::{Calendar, Chunks, DAY_MILLIS, Granularity};
use crate::job::{Function, Group, Job};
use crate::part::even_ranges;
use crate::schema::{Field, Schema};
use crate::spill::Sorter;
use crate::spill::entry::{self, Entry};
use crate::threads::{self, Queue};
use crate::transform::key::Encoder;
use crate::transform::{Flow, Pinner, Stored, StoredColumn, Window};

/// Enough rows to repay planning the query.
const BATCH_ROWS: usize = 32 << 10;
const RUN_BYTES: usize = 4 << 20;
/// A spilled key starts with a hash of the rest, which sorts quickly and shares groups out among threads.
const HASH_BYTES: usize = 8;

/// Takes some groups: their keys, and for each its count of rows and then each metric.
type Emit<'e> = &'e mut dyn FnMut(Stored, &[Aggregate]) -> Result<()>;

struct Grouping<'a> {
    job: &'a Job,
    group: &'a Group,
    /// The pinned fields of a key: the time, then those of `by`.
    fields: Vec<usize>,
    /// Of the table.
    room: usize,
    /// Whether the last table that filled had nearly as many groups as rows. A small one then does as well, and is quicker.
    is_futile: AtomicBool,
    sorters: Vec<Sorter>,
}

pub fn group<'a>(job: &'a Job, group: &'a Group, rows: Flow, memory: usize) -> Result<Flow<'a>> {
    let grouping = Grouping {
        job,
        group,
        fields: [0].into_iter().chain(group.by.iter().flat_map(|&column| job.pinned.fields_of(column))).collect(),
        room: memory / 8 * 3,
        is_futile: false.into(),
        sorters: (0..threads::count()).map(|_| Sorter::new(memory / 4 / threads::count())).collect(),
    };
    let (totals, rows_in) = (Mutex::new(grouping.new_totals()), AtomicU64::new(0));
    rows.drain(|pour| {
        let (mut waiting, mut rows, mut bytes) = (Vec::new(), 0, 0);
        pour(&mut |stored| {
            rows_in.fetch_add(stored.rows() as u64, Ordering::Relaxed);
            (rows, bytes) = (rows + stored.rows(), bytes + stored.bytes());
            waiting.push(stored);
            if rows >= BATCH_ROWS || bytes >= grouping.room / 16 || waiting.len() >= 256 {
                (rows, bytes) = (0, 0);
                grouping.add(&std::mem::take(&mut waiting), &totals)?;
            }
            Ok(())
        })?;
        grouping.add(&waiting, &totals)
    })?;
    let mut held = Some(totals.into_inner().expect("no holder panics").finish());
    if let Some(rest) = held.take_if(|_| grouping.sorters.iter().any(|sorter| !sorter.is_empty())) {
        grouping.spill(rest)?;
    }

    Ok(Flow::new(threads::count(), move |drain| {
        let ranges = Queue::new(even_ranges(0..held.as_ref().map_or(0, Finished::count), Pinner::FRAME_ROWS).collect());
        let (sorters, rows_out) = (Queue::new(grouping.sorters.iter().collect()), AtomicU64::new(0));
        threads::on_each(threads::count(), || {
            drain(&mut |sink| {
                let emit: Emit = &mut |keys, aggregates| {
                    let counts = aggregates.iter().step_by(1 + group.metrics.len()).map(|rows| rows.count);
                    rows_out.fetch_add(counts.sum(), Ordering::Relaxed);
                    sink(grouping.rows_of(keys, aggregates)?)
                };
                while let Some((held, groups)) = held.as_ref().zip(ranges.next()) {
                    emit(held.keys(groups.clone()), &held.aggregates(groups))?;
                }
                std::iter::from_fn(|| sorters.next()).try_for_each(|sorter| grouping.merge(sorter, emit))
            })
        })?;
        match (rows_in.into_inner(), rows_out.into_inner()) {
            (rows_in, rows_out) if rows_in == rows_out => Ok(()),
            (rows_in, rows_out) => Err(Error::bug(format!("{rows_in} rows went in, and the groups count {rows_out}"))),
        }
    }))
}

impl<'a> Grouping<'a> {
    fn key_fields(&self) -> Vec<Field> {
        self.fields.iter().map(|&field| self.job.pinned.fields()[field].clone()).collect()
    }

    fn new_totals(&self) -> Totals<'a> {
        Totals::new(self.key_fields()[1..].iter().map(|field| field.kind).collect(), &self.group.metrics, self.room)
    }

    fn add(&self, batches: &[Stored], totals: &Mutex<Totals<'a>>) -> Result<()> {
        let (arguments, keys) =
            (self.arguments(batches)?, batches.iter().map(|stored| self.keys(stored)).collect::<Vec<_>>());
        let (mut totals, mut first) = (totals.lock().expect("no holder panics"), 0);
        for keys in keys.into_iter().filter(|keys| keys.rows() > 0) {
            totals.add(&keys, &arguments, first)?;
            first += keys.rows();
        }
        let is_futile = self.is_futile.load(Ordering::Relaxed);
        if !totals.is_full(if is_futile { self.room / 8 } else { self.room }) {
            return Ok(());
        }
        self.is_futile.store(totals.saves_little(), Ordering::Relaxed);
        let full = std::mem::replace(&mut *totals, self.new_totals()).finish();
        // Only beside a small table is there room to fill the next one meanwhile.
        if is_futile {
            drop(totals);
        }
        self.spill(full)
    }

    /// By their positions, for all these rows together.
    fn arguments(&self, batches: &[Stored]) -> Result<Vec<Values>> {
        let has_rows = batches.iter().any(|stored| stored.rows() > 0);
        let Some((query, used)) = self.group.arguments.as_ref().filter(|_| has_rows) else { return Ok(Vec::new()) };
        let frame = query
            .run(vec![Stored::frame(batches, &self.job.pinned, used)?])
            .map_err(|error| error.context("[group]"))?;
        let mut arguments = Vec::new();
        for metric in &self.group.metrics {
            if let Some((position, pinned)) = metric.argument.filter(|&(position, _)| position == arguments.len()) {
                let values = Values::new(&frame.columns()[position], pinned);
                arguments.push(values.map_err(|error| error.context(format!("metric `{}`", metric.column.name)))?);
            }
        }
        Ok(arguments)
    }

    fn keys(&self, stored: &Stored) -> Stored {
        let (calendar, every) = (self.job.calendar, self.group.every);
        // Buckets are counted from the start of the chunk, or in a month or a year from that of the day.
        let origin = chrono::TimeDelta::milliseconds(calendar.origin.num_milliseconds() % DAY_MILLIS);
        let is_long = calendar.granularity.period().months > 0 && every.is_some();
        let mut outer = Chunks::new(if is_long {
            Calendar { granularity: Granularity::Day, origin, ..calendar }
        } else {
            calendar
        });
        let bucket = |&time: &i64| match (every, outer.of(time).start) {
            (Some(every), start) if every < DAY_MILLIS => time - (time - start) % every,
            (None, _) if calendar.granularity == Granularity::All => 0,
            (_, start) => start,
        };
        let buckets = StoredColumn::Long(PrimitiveArray::from_vec(stored.times().iter().map(bucket).collect()));
        Stored {
            columns: [buckets]
                .into_iter()
                .chain(self.fields[1..].iter().map(|&field| stored.columns[field].clone()))
                .collect(),
        }
    }

    fn spill(&self, totals: Finished) -> Result<()> {
        let (encoder, mut runs, mut key) =
            (Encoder::fields(0..self.fields.len()), vec![Vec::new(); self.sorters.len()], Vec::new());
        let mut put = |keys: &Stored, row: usize, suffix: &[u8], value: &[u8]| {
            key.clear();
            key.resize(HASH_BYTES, 0);
            encoder.write(keys, row, &mut key);
            let hash = xxh3_64(&key[HASH_BYTES..]);
            key[..HASH_BYTES].copy_from_slice(&hash.to_be_bytes());
            key.extend_from_slice(suffix);
            let share = hash as usize % runs.len();
            entry::put(&mut runs[share], &key, value);
            if runs[share].len() >= RUN_BYTES.min(self.room / 8) {
                self.sorters[share].add(&std::mem::take(&mut runs[share]))?;
            }
            Ok::<_, Error>(())
        };
        for groups in even_ranges(0..totals.count(), Pinner::FRAME_ROWS) {
            let (keys, aggregates) = (totals.keys(groups.clone()), totals.aggregates(groups));
            for (row, aggregates) in aggregates.chunks(1 + self.group.metrics.len()).enumerate() {
                put(&keys, row, &[], &postcard::to_allocvec(aggregates).map_err(Error::bug)?)?;
            }
        }
        if totals.distinct().next().is_some() {
            let keys = totals.keys(0..totals.count());
            totals.distinct().try_for_each(|(group, value)| put(&keys, group, value, &[]))?;
        }
        runs.iter().zip(&self.sorters).filter(|(run, _)| !run.is_empty()).try_for_each(|(run, sorter)| sorter.add(run))
    }

    /// Adds up what was spilled of each of a sorter's groups.
    fn merge(&self, sorter: &Sorter, emit: Emit) -> Result<()> {
        let (mut keys, mut totals, width) =
            (Vec::<Vec<u8>>::new(), Vec::<Aggregate>::new(), 1 + self.group.metrics.len());
        let mut flush = |keys: Vec<Vec<u8>>, totals: Vec<Aggregate>| {
            let columns = Encoder::fields(0..self.fields.len())
                .columns(&self.key_fields(), keys.iter().map(|key| &key[HASH_BYTES..]));
            if keys.is_empty() { Ok(()) } else { emit(Stored { columns }, &totals) }
        };
        sorter.groups(|key, entries| {
            if let Some(metric) = keys.last().and_then(|own| key.strip_prefix(&own[..])?.first_chunk()) {
                totals[(keys.len() - 1) * width + 1 + u32::from_le_bytes(*metric) as usize].count += 1;
                return Ok(());
            }
            if keys.len() == Pinner::FRAME_ROWS {
                flush(std::mem::take(&mut keys), std::mem::take(&mut totals))?;
            }
            totals.resize(totals.len() + width, Aggregate::default());
            for Entry { value, .. } in Entry::all(entries) {
                let functions =
                    [Function::Count].into_iter().chain(self.group.metrics.iter().map(|metric| metric.function));
                let spilled: Vec<Aggregate> = postcard::from_bytes(value).map_err(Error::bug)?;
                // Two runs may have counted the same distinct value.
                let parts = totals[keys.len() * width..].iter_mut().zip(spilled).zip(functions);
                for ((total, more), function) in parts.filter(|(_, function)| *function != Function::CountDistinct) {
                    total.absorb(function, more)?;
                }
            }
            keys.push(key.to_vec());
            Ok(())
        })?;
        flush(keys, totals)
    }

    fn rows_of(&self, mut keys: Stored, aggregates: &[Aggregate]) -> Result<Stored> {
        let Self { job, group, .. } = self;
        if job.pinned.has_time && job.pinned.fields_of(0).len() > 1 {
            keys.columns.insert(1, StoredColumn::nulls(group.schema.fields()[1].kind, keys.rows()));
        }
        if group.metrics.is_empty() {
            return Ok(keys);
        }
        let metrics =
            Schema::timeless(group.metrics.iter().map(|metric| metric.column.clone()).collect(), job.pinned.zone);
        let mut pinner = Pinner::new(&metrics, Window::All);
        pinner.describe_rows("the metrics of a group".to_owned());
        pinner.admit_unseen(keys.rows());
        for (number, metric) in group.metrics.iter().enumerate() {
            pinner.extend(number, aggregates.chunks(1 + group.metrics.len()).map(|own| own[1 + number].value(metric)));
        }
        keys.columns.extend(Stored::new(&metrics, &pinner.take_frame()?, None)?.columns.split_off(1));
        Ok(keys)
    }
}
