//! Sorts entries by key, however many there are: in runs that fit the cache, which are then merged.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::ops::Range;
use std::sync::Mutex;

use bytes::{Buf, Bytes};

use super::Spill;
use super::entry::{Entry, Prefix};
use crate::error::{Error, Result};

/// A merge holds one block of each spilled run.
const BLOCK_BYTES: usize = 32 << 10;

pub struct Sorter {
    spill: Spill,
    runs: Mutex<Vec<Run>>,
}

/// Sorted entries: first those in memory, then those in the spill file.
#[derive(Clone, Default)]
struct Run {
    bytes: Bytes,
    /// Blocks of whole entries, each compressed, the last one first.
    spilled: Vec<Range<u64>>,
    prefix: Prefix,
}

impl Sorter {
    pub fn new(memory: usize) -> Self {
        Self { spill: Spill::new(memory), runs: Mutex::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.lock().expect("no holder panics").is_empty()
    }

    /// Takes entries in any order.
    pub fn add(&self, entries: &[u8]) -> Result<()> {
        let mut rest = entries;
        let mut order: Vec<(Prefix, &[u8])> =
            Entry::all(entries).filter_map(|entry| Some((entry.prefix(), rest.split_off(..entry.size())?))).collect();
        order.sort_unstable_by(|(a_prefix, a), (b_prefix, b)| a_prefix.order(*b_prefix, || compare_in_full(a, b)));
        let mut sorted = Vec::with_capacity(entries.len());
        order.into_iter().for_each(|(_, entry)| sorted.extend_from_slice(entry));
        let run = match self.spill.admits(sorted.len()) {
            true => Run { bytes: sorted.into(), ..Run::default() },
            false => Run { spilled: self.write_blocks(&sorted)?, ..Run::default() },
        };
        self.runs.lock().expect("no holder panics").push(run);
        Ok(())
    }

    fn write_blocks(&self, mut entries: &[u8]) -> Result<Vec<Range<u64>>> {
        let (mut compressed, mut blocks) = (Vec::new(), Vec::new());
        while !entries.is_empty() {
            let mut length = 0;
            while let Some(entry) = Entry::first(&entries[length..]).filter(|_| length < BLOCK_BYTES) {
                length += entry.size();
            }
            let start = compressed.len() as u64;
            compressed.extend(lz4_flex::block::compress_prepend_size(&entries[..length]));
            blocks.push(start..compressed.len() as u64);
            entries = &entries[length..];
        }
        let offset = self.spill.write(&compressed)?.start;
        Ok(blocks.into_iter().rev().map(|block| offset + block.start..offset + block.end).collect())
    }

    /// Visits each key in order, with all its entries.
    pub fn groups(&self, mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        let mut heap = BinaryHeap::new();
        for mut run in self.runs.lock().expect("no holder panics").iter().cloned() {
            heap.extend(run.fill(&self.spill)?.then_some(run));
        }
        let (mut group, mut prefix) = (Vec::new(), Prefix::default());
        while let Some(mut run) = heap.peek_mut() {
            let next = run.entry();
            if let Some(Entry { key, .. }) =
                Entry::first(&group).filter(|first| prefix.order(run.prefix, || first.key.cmp(next.key)).is_ne())
            {
                visit(key, &group)?;
                group.clear();
            }
            prefix = run.prefix;
            let size = next.size();
            group.extend_from_slice(&run.bytes[..size]);
            run.bytes.advance(size);
            if !run.fill(&self.spill)? {
                PeekMut::pop(run);
            }
        }
        Entry::first(&group).map_or(Ok(()), |first| visit(first.key, &group))
    }
}

/// Kept apart, so that comparing prefixes is inlined into the sort.
#[inline(never)]
fn compare_in_full(a: &[u8], b: &[u8]) -> Ordering {
    Entry::first(a).map(|entry| entry.key).cmp(&Entry::first(b).map(|entry| entry.key))
}

impl Run {
    /// Gets the next entry into memory, if there is one.
    #[inline]
    fn fill(&mut self, spill: &Spill) -> Result<bool> {
        if self.bytes.is_empty() {
            let Some(block) = self.spilled.pop() else { return Ok(false) };
            self.bytes = lz4_flex::block::decompress_size_prepended(&spill.read(block)?).map_err(Error::bug)?.into();
        }
        self.prefix = self.entry().prefix();
        Ok(true)
    }

    #[inline(always)]
    fn entry(&self) -> Entry<'_> {
        Entry::first(&self.bytes).expect("a run in the heap is filled")
    }
}

/// The heap gives its greatest first, so the least key counts as that.
impl Ord for Run {
    fn cmp(&self, other: &Self) -> Ordering {
        other.prefix.order(self.prefix, || compare_in_full(&other.bytes, &self.bytes))
    }
}

impl PartialOrd for Run {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Run {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Run {}
