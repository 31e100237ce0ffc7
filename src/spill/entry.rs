//! The one layout of sorted runs and of the maps on the store: two little-endian lengths, a key and a value.

use std::cmp::Ordering;

const HEADER_BYTES: usize = 8;

#[inline]
pub fn put(out: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    out.extend([key.len(), value.len()].map(|length| (length as u32).to_le_bytes()).as_flattened());
    out.extend_from_slice(key);
    out.extend_from_slice(value);
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl<'a> Entry<'a> {
    /// The entry at the start of the bytes, if it is there whole.
    #[inline]
    pub fn first(bytes: &'a [u8]) -> Option<Self> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let lengths = u64::from_le_bytes(*header);
        let (key, rest) = rest.split_at_checked(lengths as u32 as usize)?;
        Some(Self { key, value: rest.get(..(lengths >> 32) as usize)? })
    }

    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || Self::first(bytes).inspect(|entry| bytes = &bytes[entry.size()..]))
    }

    pub fn size(self) -> usize {
        HEADER_BYTES + self.key.len() + self.value.len()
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
            let [first, second] = [&a, &b].map(|key| Entry { key, value: &[] }.prefix());
            assert_eq!(first.order(second, || a.cmp(&b)), a.cmp(&b));
        }
    }
}
