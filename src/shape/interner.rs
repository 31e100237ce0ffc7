//! Numbers distinct strings of bytes in the order they come.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry as Slot;

#[derive(Default)]
pub struct Interner {
    bytes: Vec<u8>,
    ends: Vec<usize>,
    numbers: HashTable<(u64, u32)>,
    hasher: RandomState,
}

impl Interner {
    #[inline]
    pub fn number(&mut self, key: &[u8]) -> usize {
        let (hash, Self { bytes, ends, numbers, .. }) = (self.hasher.hash_one(key), &mut *self);
        let is_same = |&(own, number): &(u64, u32)| own == hash && Self::slice(bytes, ends, number as usize) == key;
        match numbers.entry(hash, is_same, |&(hash, _)| hash) {
            Slot::Occupied(found) => found.get().1 as usize,
            Slot::Vacant(place) => {
                place.insert((hash, ends.len() as u32));
                bytes.extend_from_slice(key);
                ends.push(bytes.len());
                ends.len() - 1
            }
        }
    }

    pub fn count(&self) -> usize {
        self.ends.len()
    }

    pub fn get(&self, number: usize) -> &[u8] {
        Self::slice(&self.bytes, &self.ends, number)
    }

    #[inline]
    fn slice<'b>(bytes: &'b [u8], ends: &[usize], number: usize) -> &'b [u8] {
        &bytes[number.checked_sub(1).map_or(0, |before| ends[before])..ends[number]]
    }

    pub fn memory(&self) -> usize {
        self.bytes.len() + 40 * self.ends.len()
    }
}
