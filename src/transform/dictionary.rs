//! Codes strings as positions in a list of the distinct ones.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use polars_arrow::array::{Array, MutableBinaryViewArray, Utf8ViewArray, View};

use crate::part::Coded;

pub struct Dictionary {
    entries: MutableBinaryViewArray<str>,
    /// Each entry's id, beside enough of its hash to grow the table without reading the strings again.
    table: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl Default for Dictionary {
    fn default() -> Self {
        let mut entries = MutableBinaryViewArray::new();
        entries.push_value("");
        Self { entries, table: HashTable::new(), hasher: RandomState::default() }
    }
}

impl Dictionary {
    /// Appends the id of each of these rows.
    pub fn code(&mut self, strings: &Utf8ViewArray, rows: impl Iterator<Item = usize>, ids: &mut Vec<u32>) {
        let (views, validity) = (strings.views().as_slice(), strings.validity());
        ids.extend(rows.map(|row| match views[row] {
            _ if validity.is_some_and(|validity| !validity.get_bit(row)) => Coded::NULL,
            // A view holds a short string whole, so comparing the views compares the strings.
            view if view.length <= View::MAX_INLINE_SIZE => {
                let (key, entries) = (view.as_u128(), self.entries.views());
                let hash = self.hasher.hash_one(key) as u32;
                let found = self.table.find(spread(hash), |&(_, id)| entries[id as usize].as_u128() == key);
                found.map(|&(_, id)| id).unwrap_or_else(|| self.insert(hash, strings.value(row)))
            }
            _ => {
                let text = strings.value(row);
                let hash = self.hasher.hash_one(text) as u32;
                let found =
                    self.table.find(spread(hash), |&(own, id)| own == hash && self.entries.value(id as usize) == text);
                found.map(|&(_, id)| id).unwrap_or_else(|| self.insert(hash, text))
            }
        }));
    }

    fn insert(&mut self, hash: u32, text: &str) -> u32 {
        let id = self.entries.len() as u32;
        self.entries.push_value(text);
        self.table.insert_unique(spread(hash), (hash, id), |&(hash, _)| spread(hash));
        id
    }

    pub fn entries(&self) -> usize {
        self.entries.len()
    }

    /// The memory held by the strings that are too long for their views.
    pub fn heap_bytes(&self) -> usize {
        self.entries.total_buffer_len()
    }

    pub fn finish(self) -> Utf8ViewArray {
        self.entries.freeze()
    }
}

/// The table reads both ends of a 64-bit hash.
fn spread(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
