//! The one layout of sorted runs and of the maps on the store: two little-endian lengths, a key and a value.

const HEADER_BYTES: usize = 8;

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

    /// Orders most keys without a look at the rest of them.
    #[inline]
    pub fn prefix(self) -> u128 {
        let (mut bytes, length) = ([0; 16], self.key.len().min(16));
        bytes[..length].copy_from_slice(&self.key[..length]);
        u128::from_be_bytes(bytes)
    }
}
