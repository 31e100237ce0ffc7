//! Sorts one reader's rows into chunks, and decides when a chunk's rows make a file.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::interval::{Calendar, Chunks, Interval, MAX_CHUNKS, too_many_chunks};
use crate::schema::Schema;
use crate::transform::{PartBuilder, Stored};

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

pub struct Cutter<'a> {
    schema: &'a Schema,
    chunks: Chunks,
    limits: Limits,
    open: BTreeMap<Interval, PartBuilder<'a>>,
    open_bytes: usize,
}

impl<'a> Cutter<'a> {
    pub fn new(schema: &'a Schema, calendar: Calendar, limits: Limits) -> Self {
        Self { schema, chunks: Chunks::new(calendar), limits, open: BTreeMap::new(), open_bytes: 0 }
    }

    /// Takes rows, and hands each part that is now full to `emit`.
    pub fn push(&mut self, stored: &Stored, emit: &impl Fn(Interval, PartBuilder<'a>) -> Result<()>) -> Result<()> {
        let Some(first) = stored.times().first().map(|&time| self.chunks.of(time)) else { return Ok(()) };
        if stored.times().iter().all(|&time| first.holds(time)) {
            self.append(first, stored, None, emit)?;
        } else {
            let mut rows_by_chunk = BTreeMap::<Interval, Vec<usize>>::new();
            for (row, &time) in stored.times().iter().enumerate() {
                rows_by_chunk.entry(self.chunks.of(time)).or_default().push(row);
            }
            rows_by_chunk.iter().try_for_each(|(&chunk, rows)| self.append(chunk, stored, Some(rows), emit))?;
        }
        if self.open.len() > MAX_CHUNKS {
            return Err(too_many_chunks());
        }
        while self.open_bytes > self.limits.bytes
            && let Some((&largest, _)) = self.open.iter().max_by_key(|(_, builder)| builder.bytes())
        {
            self.close(largest, emit)?;
        }
        Ok(())
    }

    pub fn into_rest(self) -> BTreeMap<Interval, PartBuilder<'a>> {
        self.open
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
