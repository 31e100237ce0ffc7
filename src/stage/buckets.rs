//! Puts aside rows that are spread over more chunks than memory can fill, so that each chunk still gets few files.
//!
//! A chunk's rows all go to one bucket. Each bucket is then cut on its own, and may be put aside again in finer ones.

use std::collections::BTreeMap;
use std::sync::Mutex;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::Result;
use crate::interval::Chunks;
use crate::schema::Field;
use crate::spill::{Piece, Pile, PileWriter};
use crate::transform::{Sink, Stored};

const FAN_OUT: u64 = 32;

pub struct Buckets<'a> {
    pile: Pile<'a>,
    /// The numbers of each bucket's pieces.
    filled: Mutex<BTreeMap<u64, Vec<u32>>>,
}

/// One thread's way into the buckets.
pub struct Dealer<'b, 'a> {
    buckets: &'b Buckets<'a>,
    count: u64,
    writers: BTreeMap<u64, PileWriter<'b, 'a>>,
}

impl<'a> Buckets<'a> {
    pub fn new(fields: &'a [Field], memory: usize) -> Self {
        Self { pile: Pile::new(fields, memory), filled: Mutex::default() }
    }

    /// For rows that have been through so many buckets already.
    pub fn dealer(&self, round: u32) -> Dealer<'_, 'a> {
        Dealer { buckets: self, count: FAN_OUT.saturating_pow(round + 1), writers: BTreeMap::new() }
    }

    /// The pieces of each bucket so far. No dealer may be at work.
    pub fn take(&self) -> Vec<Vec<Piece>> {
        let (mut pieces, filled) =
            (self.pile.take_pieces(), std::mem::take(&mut *self.filled.lock().expect("no holder panics")));
        let mut piece = |number: u32| std::mem::take(&mut pieces[number as usize]);
        filled.into_values().map(|numbers| numbers.into_iter().map(&mut piece).collect()).collect()
    }

    pub fn read(&self, bucket: Vec<Piece>, sink: Sink) -> Result<()> {
        bucket.into_iter().try_for_each(|piece| self.pile.read(&piece, None, sink))
    }
}

impl Dealer<'_, '_> {
    pub fn push(&mut self, stored: &Stored, chunks: &mut Chunks) -> Result<()> {
        let mut rows_by_bucket = BTreeMap::<u64, Vec<usize>>::new();
        for (row, &time) in stored.times().iter().enumerate() {
            rows_by_bucket.entry(xxh3_64(&chunks.of(time).start.to_le_bytes()) % self.count).or_default().push(row);
        }
        rows_by_bucket.into_iter().try_for_each(|(bucket, rows)| {
            let writer = self.writers.entry(bucket).or_insert_with(|| self.buckets.pile.writer(FAN_OUT as usize / 4));
            writer.push(stored, Some(&rows)).map(drop)
        })
    }

    pub fn is_in_use(&self) -> bool {
        !self.writers.is_empty()
    }

    pub fn finish(self) -> Result<()> {
        for (bucket, writer) in self.writers {
            let pieces = writer.finish()?;
            self.buckets.filled.lock().expect("no holder panics").entry(bucket).or_default().extend(pieces);
        }
        Ok(())
    }
}
