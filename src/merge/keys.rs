//! Questions about the keys of a merge, asked before its winners are picked.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::sync::atomic::Ordering;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use polars_arrow::bitmap::Bitmap;

use super::candidate::{Candidate, Origin, rank};
use super::{Map, Merge};
use crate::error::{Error, Result};
use crate::interval::{Interval, iso};
use crate::schema::Op;
use crate::transform::key::Encoder;
use crate::transform::{Cell, Pinner, Stored};

/// A Bloom filter of the keys that changes have. A staged row that it rules out needs no merging.
pub struct KeyFilter {
    key: Encoder,
    words: Vec<u64>,
    hasher: RandomState,
}

/// Keys whose place a repair cannot tell from its interval alone.
pub struct Unsettled<'m> {
    key: &'m Encoder,
    keys: HashSet<Vec<u8>>,
}

impl Merge<'_> {
    /// The starts of the chunks that the changes may touch. Without `locations`, a key's time says where it is.
    pub fn touched(&self, mut locations: Option<Map>) -> Result<(BTreeSet<i64>, KeyFilter)> {
        let words = (self.rows.load(Ordering::Relaxed) / 2).min(self.piece_bytes / 8).next_power_of_two();
        let mut filter = KeyFilter { key: self.key.clone(), words: vec![0; words], hasher: RandomState::default() };
        let (mut chunks, mut places) = (BTreeSet::new(), Vec::new());
        self.groups(&self.sorters[0], |key, candidates| {
            let mut changes: Vec<_> = candidates.into_iter().filter(|candidate| candidate.is_incoming()).collect();
            if changes.is_empty() {
                return Ok(());
            }
            places.push(filter.place(key));
            if places.len() == Pinner::FRAME_ROWS {
                filter.set(&mut places);
            }
            rank(&mut changes);
            chunks.extend(changes.iter().rfind(|change| change.mark.op != Op::Delete).and_then(|best| best.mark.chunk));
            chunks.extend(match &mut locations {
                Some(locations) => location(locations, key)?,
                None => changes[0].mark.chunk,
            });
            Ok(())
        })?;
        filter.set(&mut places);
        Ok((chunks, filter))
    }

    /// The keys that have left the repaired interval, and those that have come into it from another chunk.
    pub fn unsettled(&self, repaired: Interval, mut locations: Map) -> Result<Unsettled<'_>> {
        let mut keys = HashSet::default();
        self.groups(&self.sorters[0], |key, candidates| {
            let origins = candidates.iter().fold(0, |origins, candidate| origins | 1 << candidate.mark.origin as u8);
            let has = |origin: Origin| origins & 1 << origin as u8 != 0;
            // In a log of changes, a key that we do not hold may have a delete with no time.
            let mut is_elsewhere = || {
                Ok::<_, Error>(
                    self.job.has_op() || location(&mut locations, key)?.is_some_and(|chunk| !repaired.holds(chunk)),
                )
            };
            if !has(Origin::Repair) || (!has(Origin::Suspect) && is_elsewhere()?) {
                keys.insert(key.to_vec());
            }
            Ok(())
        })?;
        Ok(Unsettled { key: &self.key, keys })
    }

    /// Fills an empty map with each key's chunk, and refuses a key that two rows have.
    pub fn index(&self, mut locations: Option<&mut Map>) -> Result<()> {
        let mut visit = |key: &[u8], candidates: Vec<Candidate>| {
            let mut chunks = candidates.iter().map(|candidate| candidate.mark.chunk.unwrap_or_default());
            match (chunks.next(), chunks.next(), &mut locations) {
                (Some(first), Some(second), _) => Err(Error::data(format!(
                    "two rows have the key {}, in the chunks from {} and {}",
                    self.describe(key),
                    iso(first.min(second)),
                    iso(first.max(second))
                ))
                .note(
                    "A key may have only one row: correct `key`, or reload both chunks together without the duplicate.",
                )),
                (Some(chunk), None, Some(locations)) => locations.set(key, Some(&chunk.to_le_bytes())),
                _ => Ok(()),
            }
        };
        self.sorters.iter().try_for_each(|sorter| self.groups(sorter, &mut visit))
    }

    pub(super) fn describe(&self, key: &[u8]) -> String {
        let fields = self.job.pinned.fields();
        let cell = |(field, cell): (usize, Cell)| match cell {
            Cell::Null => format!("{} = null", fields[field].name),
            Cell::Long(value) => format!("{} = {value}", fields[field].name),
            Cell::Double(value) => format!("{} = {value}", fields[field].name),
            Cell::String(text) => format!("{} = {text:?}", fields[field].name),
        };
        self.key
            .read(key)
            .into_iter()
            .filter(|(field, _)| !fields[*field].name.starts_with("__micros"))
            .map(cell)
            .collect::<Vec<_>>()
            .join(", ")
    }
}

fn location(locations: &mut Map, key: &[u8]) -> Result<Option<i64>> {
    Ok(locations.get(key)?.and_then(|chunk| chunk.try_into().ok()).map(i64::from_le_bytes))
}

/// Something of each row's key.
fn of_keys<T>(key: &Encoder, stored: &Stored, derive: impl Fn(&[u8]) -> T) -> Vec<T> {
    let mut bytes = Vec::new();
    Vec::from_iter((0..stored.rows()).map(|row| {
        bytes.clear();
        key.write(stored, row, &mut bytes);
        derive(&bytes)
    }))
}

/// Words are read and set many at a time, so that the processor has their cache misses under way at once.
impl KeyFilter {
    pub fn may_change(&self, stored: &Stored) -> Bitmap {
        let places = of_keys(&self.key, stored, |key| self.place(key));
        Bitmap::from_trusted_len_iter(places.into_iter().map(|(word, bits)| self.words[word] & bits == bits))
    }

    fn set(&mut self, places: &mut Vec<(usize, u64)>) {
        places.drain(..).for_each(|(word, bits)| self.words[word] |= bits);
    }

    fn place(&self, key: &[u8]) -> (usize, u64) {
        let hash = self.hasher.hash_one(key);
        (
            (hash >> 18) as usize & (self.words.len() - 1),
            [0, 6, 12].iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63)),
        )
    }
}

impl Unsettled<'_> {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn among(&self, stored: &Stored) -> Bitmap {
        of_keys(self.key, stored, |key| self.keys.contains(key)).into()
    }

    /// The values that these keys have in one field, unless they are too many to put in a query.
    pub fn values(&self, field: usize) -> Vec<Cell<'static>> {
        const MOST: usize = 50_000;
        let keys = self.keys.iter().filter(|_| self.keys.len() <= MOST);
        keys.filter_map(|key| self.key.read(key).into_iter().find(|(own, _)| *own == field))
            .map(|(_, cell)| cell)
            .collect()
    }
}
