//! Codes strings as positions in a list of the distinct ones.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use polars_arrow::array::{Array, MutableBinaryViewArray, Utf8ViewArray, View};

use crate::part::NULL_ID;

/// No view of a short string looks like this, since its length would be too great.
const NULL_KEY: u128 = u128::MAX;

/// So many stay in the processor's cache.
const CACHED_ENTRIES: usize = 20_000;

pub struct Dictionary {
    entries: MutableBinaryViewArray<str>,
    /// A view holds a short string whole, so it is its own key and a look-up reads nothing else.
    short: HashTable<([u8; 16], u32)>,
    /// Enough of each hash to grow the table without reading the strings again.
    long: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl Default for Dictionary {
    fn default() -> Self {
        let mut dictionary = Self {
            entries: MutableBinaryViewArray::new(),
            short: HashTable::new(),
            long: HashTable::new(),
            hasher: RandomState::default(),
        };
        let null = dictionary.insert_short(NULL_KEY, "");
        debug_assert_eq!(null, NULL_ID);
        dictionary
    }
}

impl Dictionary {
    /// The id of each of these rows.
    pub fn code(&mut self, strings: &Utf8ViewArray, rows: impl Iterator<Item = usize> + Clone) -> Vec<u32> {
        let (views, validity) = (strings.views().as_slice(), strings.validity());
        if self.short.len() > CACHED_ENTRIES {
            // This pass never waits for a row, so the processor has many cache misses under way at once.
            let likely = |row: usize| {
                self.short.iter_hash(self.hasher.hash_one(views[row].as_u128())).next().map_or(0, |(_, id)| *id)
            };
            std::hint::black_box(rows.clone().map(likely).fold(0, u32::wrapping_add));
        }
        let mut ids = Vec::with_capacity(rows.size_hint().0);
        for row in rows {
            let (view, is_valid) = (views[row], validity.is_none_or(|validity| validity.get_bit(row)));
            ids.push(if view.length > View::MAX_INLINE_SIZE && is_valid {
                self.code_long(strings.value(row))
            } else {
                // Null is looked up like any value, because a branch on it would be mispredicted.
                let key = std::hint::select_unpredictable(is_valid, view.as_u128(), NULL_KEY);
                match self.short.find(self.hasher.hash_one(key), |(own, _)| *own == key.to_ne_bytes()) {
                    Some(&(_, id)) => id,
                    None => self.insert_short(key, strings.value(row)),
                }
            });
        }
        ids
    }

    #[cold]
    fn insert_short(&mut self, key: u128, text: &str) -> u32 {
        let id = self.push(text);
        let hash = |key: u128| self.hasher.hash_one(key);
        self.short.insert_unique(hash(key), (key.to_ne_bytes(), id), |&(key, _)| hash(u128::from_ne_bytes(key)));
        id
    }

    /// For a string that no view holds whole.
    pub fn code_long(&mut self, text: &str) -> u32 {
        // The table reads both ends of a 64-bit hash.
        let spread = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let hash = self.hasher.hash_one(text) as u32;
        let is_same = |&(own, id): &(u32, u32)| own == hash && self.entries.value(id as usize) == text;
        if let Some(&(_, id)) = self.long.find(spread(hash), is_same) {
            return id;
        }
        let id = self.push(text);
        self.long.insert_unique(spread(hash), (hash, id), |&(hash, _)| spread(hash));
        id
    }

    fn push(&mut self, text: &str) -> u32 {
        self.entries.push_value(text);
        self.entries.len() as u32 - 1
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
