//! Sorts one reader's rows into chunks, and decides when a chunk's rows make a file.

use std::collections::BTreeMap;

use super::buckets::Dealer;
use crate::error::Result;
use crate::interval::{Chunks, Interval, MAX_CHUNKS, too_many_chunks};
use crate::job::Job;
use crate::schema::Schema;
use crate::transform::{PartBuilder, Pinner, Stored};

#[derive(Clone, Copy)]
pub struct Limits {
    bytes: usize,
}

impl Limits {
    /// A little over the five million that Druid advises, so that a reader's share of a round number stays whole.
    const MAX_ROWS: usize = 6_000_000;
    /// Keeps a segment well inside the format's 2 GiB.
    const MAX_BYTES: usize = 700 << 20;
    /// Keeps a JSON file, where every repeat of a string is written out, well inside what an upload can take.
    const MAX_TEXT_BYTES: usize = 4 << 30;

    /// A reader's memory holds the part that is filling, the one being encoded, and room to work on that one.
    pub fn new(reader_memory: usize) -> Self {
        Self { bytes: (reader_memory / 100 * 36).min(Self::MAX_BYTES) }
    }

    /// How many rows of so many bytes each fit in a part, with room to spare.
    pub fn rows_that_fit(self, row_bytes: f64) -> usize {
        ((self.bytes as f64 / row_bytes) as usize).min(Self::MAX_ROWS) / 6 * 5
    }

    pub fn exceeded_by<'b>(self, builders: &[&PartBuilder<'b>]) -> bool {
        let total =
            |measure: fn(&PartBuilder<'b>) -> usize| builders.iter().map(|builder| measure(builder)).sum::<usize>();
        total(PartBuilder::rows) >= Self::MAX_ROWS
            || total(PartBuilder::bytes) >= self.bytes
            || total(PartBuilder::text_bytes) >= Self::MAX_TEXT_BYTES
    }
}

/// Rows are put aside once a frame has more chunks than this, since adding them a few at a time is slow.
const MOST_CHUNKS_IN_A_FRAME: usize = 512;
/// They are also put aside if memory is full, and no chunk has one part in so many of it.
const LEAST_SHARE_OF_A_FILE: usize = 16;

pub struct Cutter<'b, 'a> {
    schema: &'a Schema,
    chunks: Chunks,
    limits: Limits,
    open: BTreeMap<Interval, PartBuilder<'a>>,
    open_bytes: usize,
    aside: Dealer<'b, 'a>,
}

impl<'b, 'a> Cutter<'b, 'a> {
    pub fn new(job: &'a Job, limits: Limits, aside: Dealer<'b, 'a>) -> Self {
        Self {
            schema: &job.schema,
            chunks: Chunks::new(job.calendar),
            limits,
            open: BTreeMap::new(),
            open_bytes: 0,
            aside,
        }
    }

    /// Takes rows, and hands each part that is now full to `emit`.
    pub fn push(&mut self, stored: &Stored, emit: &impl Fn(Interval, PartBuilder<'a>) -> Result<()>) -> Result<()> {
        let Some(first) = stored.times().first().map(|&time| self.chunks.of(time)) else { return Ok(()) };
        if self.aside.is_in_use() {
            self.aside.push(stored, &mut self.chunks)?;
        } else if stored.times().iter().all(|&time| first.holds(time)) {
            self.append(first, stored, None, emit)?;
        } else {
            let mut rows_by_chunk = BTreeMap::<Interval, Vec<usize>>::new();
            for (row, &time) in stored.times().iter().enumerate() {
                rows_by_chunk.entry(self.chunks.of(time)).or_default().push(row);
            }
            if rows_by_chunk.len() > MOST_CHUNKS_IN_A_FRAME {
                self.put_all_aside()?;
                self.aside.push(stored, &mut self.chunks)?;
            } else {
                rows_by_chunk.iter().try_for_each(|(&chunk, rows)| self.append(chunk, stored, Some(rows), emit))?;
            }
        }
        if self.chunks.count() > MAX_CHUNKS {
            return Err(too_many_chunks());
        }
        while self.open_bytes > self.limits.bytes
            && let Some((bytes, largest)) = self.open.iter().map(|(&chunk, builder)| (builder.bytes(), chunk)).max()
        {
            if bytes >= self.limits.bytes / LEAST_SHARE_OF_A_FILE {
                self.close(largest, emit)?
            } else {
                self.put_all_aside()?
            }
        }
        Ok(())
    }

    /// Gives the rows that are neither handed on nor put aside.
    pub fn finish(self) -> Result<BTreeMap<Interval, PartBuilder<'a>>> {
        self.aside.finish().map(|()| self.open)
    }

    fn put_all_aside(&mut self) -> Result<()> {
        self.open_bytes = 0;
        for part in std::mem::take(&mut self.open).into_values().map(PartBuilder::finish_unsorted) {
            for rows in part.ranges(Pinner::FRAME_ROWS) {
                let rows = Vec::from_iter(rows.map(|row| row as u32));
                self.aside.push(&Stored::gather(&part, self.schema.fields(), &rows), &mut self.chunks)?;
            }
        }
        Ok(())
    }

    fn append(
        &mut self,
        chunk: Interval,
        stored: &Stored,
        rows: Option<&[usize]>,
        emit: &impl Fn(Interval, PartBuilder<'a>) -> Result<()>,
    ) -> Result<()> {
        self.open_bytes -= self.open.get(&chunk).map_or(0, PartBuilder::bytes);
        let is_alone = self.open.len() == 1;
        let builder = self.open.entry(chunk).or_insert_with(|| PartBuilder::new(self.schema.fields()));
        builder.append(stored, rows);
        if is_alone {
            builder.expect_to_fill(self.limits.bytes);
        }
        self.open_bytes += builder.bytes();
        if self.limits.exceeded_by(&[builder]) { self.close(chunk, emit) } else { Ok(()) }
    }

    fn close(&mut self, chunk: Interval, emit: &impl Fn(Interval, PartBuilder<'a>) -> Result<()>) -> Result<()> {
        let builder = self.open.remove(&chunk).expect("the chunk is open");
        self.open_bytes -= builder.bytes();
        emit(chunk, builder)
    }
}
