//! Codes strings as positions in a list of the distinct ones.

use std::hash::BuildHasher;
use std::hint::{black_box, select_unpredictable};

use foldhash::quality::RandomState;
use hashbrown::HashTable;
use polars_arrow::array::{Array, MutableBinaryViewArray, Utf8ViewArray, View};

use crate::part::NULL_ID;

/// The length of a short string needs four bits of its view. A slot has the string's id in the rest of that word.
const ID_SHIFT: u32 = 4;
const ID_BITS: u128 = 0xffff_fff0;
/// No short string has these lengths.
const NULL_KEY: u128 = 14;
const EMPTY: u128 = 15;
/// So many slots stay in the processor's cache.
const CACHED_SLOTS: usize = 16 << 10;

pub struct Dictionary {
    entries: MutableBinaryViewArray<str>,
    /// A view holds a short string whole, so it is its own key. Unlike a library's table, these slots can be fetched
    /// ahead with no branch, which is most of the cost of a column with many values.
    short: Vec<u128>,
    short_count: usize,
    /// Enough of each hash to grow the table without reading the strings again.
    long: HashTable<(u32, u32)>,
    hasher: RandomState,
}

impl Default for Dictionary {
    fn default() -> Self {
        let mut dictionary = Self {
            entries: MutableBinaryViewArray::new(),
            short: vec![EMPTY; 8],
            short_count: 0,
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
        if self.short.len() > CACHED_SLOTS {
            let places: Vec<usize> = rows.clone().map(|row| self.place(views[row].as_u128())).collect();
            black_box(places.into_iter().fold(0, |all, place| all ^ self.short[place] as u32));
        }
        let code = |row: usize| {
            let (view, is_valid) = (views[row], validity.is_none_or(|validity| validity.get_bit(row)));
            // Null is looked up like any value, because a branch on it would be mispredicted.
            let key = select_unpredictable(is_valid, view.as_u128(), NULL_KEY);
            if (view.length > View::MAX_INLINE_SIZE) & is_valid {
                return self.code_long(strings.value(row));
            }
            match self.short[self.find(key)] {
                EMPTY => self.insert_short(key, strings.value(row)),
                slot => slot as u32 >> ID_SHIFT,
            }
        };
        rows.map(code).collect()
    }

    #[inline(always)]
    fn place(&self, key: u128) -> usize {
        self.hasher.hash_one(key) as usize & (self.short.len() - 1)
    }

    /// The slot that has a key, or else the empty one where it belongs.
    #[inline(always)]
    fn find(&self, key: u128) -> usize {
        let mut place = self.place(key);
        while self.short[place] & !ID_BITS != key && self.short[place] != EMPTY {
            place = (place + 1) & (self.short.len() - 1);
        }
        place
    }

    #[cold]
    fn insert_short(&mut self, key: u128, text: &str) -> u32 {
        let (id, slots) = (self.push(text), self.short.len());
        self.short_count += 1;
        // A small table is kept sparse, so that few look-ups need a second slot.
        let most = if slots < 256 { slots / 16 } else { slots / 2 };
        let old = if self.short_count > most {
            std::mem::replace(&mut self.short, vec![EMPTY; 2 * slots])
        } else {
            Vec::new()
        };
        for slot in old.into_iter().filter(|&slot| slot != EMPTY).chain([key | u128::from(id << ID_SHIFT)]) {
            let place = self.find(slot & !ID_BITS);
            self.short[place] = slot;
        }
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
