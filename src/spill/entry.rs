//! The one layout of sorted runs and of the maps on the store: two lengths, a key and a value.

use std::cmp::Ordering;

use unsigned_varint::{decode, encode};

#[inline]
pub fn put(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    put_number(out, key.len() as u64);
    put_number(out, value.len() as u64);
    out.extend_from_slice(key);
    out.extend_from_slice(value);
}

/// In LEB128. There is an entry for every row, and memory that is never touched is the largest saving.
#[inline(always)]
pub fn put_number(out: &mut Vec<u8>, number: u64) {
    encode::u64(number, &mut encode::u64_buffer()).iter().for_each(|&byte| out.push(byte));
}

#[inline(always)]
pub fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    decode::u64(bytes).ok().map(|(number, rest)| (*bytes = rest, number).1)
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
    size: usize,
}

impl<'a> Entry<'a> {
    /// The entry at the start of the bytes, if it is there whole.
    #[inline(always)]
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes;
        let lengths = [take_number(&mut rest)?, take_number(&mut rest)?];
        let (key, value) = (rest.split_off(..lengths[0] as usize)?, rest.split_off(..lengths[1] as usize)?);
        Some(Self { key, value, size: bytes.len() - rest.len() })
    }

    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || Self::first(bytes).inspect(|entry| bytes = &bytes[entry.size()..]))
    }

    pub fn size(self) -> usize {
        self.size
    }

    /// Orders most keys without a look at the rest of them: their first 15 bytes, then their length up to 16.
    #[inline]
    pub fn prefix(self) -> Prefix {
        let word = |at: usize| self.key[at..].first_chunk().map_or(0, |word| u128::from(u64::from_be_bytes(*word)));
        let length = self.key.len();
        Prefix(match length {
            16.. => (word(0) << 64 | word(8)) & !0xff | 16,
            8.. => word(0) << 64 | word(length - 8) << (8 * (16 - length)) | length as u128,
            _ => self
                .key
                .iter()
                .zip(1..)
                .fold(length as u128, |bits, (&byte, at)| bits | u128::from(byte) << (128 - 8 * at)),
        })
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix(u128);

impl Prefix {
    /// Compares two keys, calling `in_full` only if their prefixes cannot tell.
    #[inline]
    pub fn order(self, other: Self, in_full: impl FnOnce() -> Ordering) -> Ordering {
        if self == other && self.0 as u8 == 16 { in_full() } else { self.cmp(&other) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prefixes_order_keys_as_their_bytes_do() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut key =
            || (0..random.usize(..20)).map(|_| [0, 0, 0, 0, 0, 0, 1, 255][random.usize(..8)]).collect::<Vec<u8>>();
        for _ in 0..20_000 {
            let (a, b) = (key(), key());
            let [first, second] = [&a, &b].map(|key| Entry { key, value: &[], size: 0 }.prefix());
            assert_eq!(first.order(second, || a.cmp(&b)), a.cmp(&b));
        }
    }
}
