//! Finds numbered things by their hashes. Unlike a library's table, its slots can be fetched ahead with no branch.

use std::hint::black_box;

/// The rest of a slot is part of the hash, which rules out nearly every other number without a look at it.
const NUMBER_BITS: u32 = 26;
const EMPTY: u32 = u32::MAX;

pub struct Slots(Vec<u32>);

impl Slots {
    /// Every number must be below this.
    pub const LIMIT: usize = (1 << NUMBER_BITS) - 1;

    pub fn with_capacity(numbers: usize) -> Self {
        Self(vec![EMPTY; (numbers + numbers / 2 + 1).next_power_of_two()])
    }

    pub fn capacity(&self) -> usize {
        self.0.len() / 3 * 2
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    /// Has the processor fetch all these hashes' slots at once.
    pub fn fetch(&self, hashes: &[u64]) {
        black_box(hashes.iter().fold(0, |all, &hash| all ^ self.0[hash as usize & (self.0.len() - 1)]));
    }

    /// The first number with this hash that passes a test, or else the place for a new one.
    #[inline(always)]
    pub fn find(&self, hash: u64, is_wanted: impl Fn(usize) -> bool) -> Result<usize, usize> {
        let mut place = hash as usize;
        loop {
            place &= self.0.len() - 1;
            let (slot, number) = (self.0[place], self.0[place] as usize & Self::LIMIT);
            if slot == EMPTY {
                return Err(place);
            }
            if slot == Self::slot(hash, number) && is_wanted(number) {
                return Ok(number);
            }
            place += 1;
        }
    }

    #[inline(always)]
    pub fn put(&mut self, place: usize, hash: u64, number: usize) {
        self.0[place] = Self::slot(hash, number);
    }

    #[inline(always)]
    fn slot(hash: u64, number: usize) -> u32 {
        (hash >> 32) as u32 >> NUMBER_BITS << NUMBER_BITS | number as u32
    }
}
