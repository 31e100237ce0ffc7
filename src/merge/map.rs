//! A sorted map on the store. A change writes new leaves and a new root, so the ledger can switch to it in one record.

use std::collections::VecDeque;

use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Error, Result};
use crate::spill::entry::{self, Entry};
use crate::store::Uploads;

/// A leaf is split in two at twice this.
pub const LEAF_BYTES: usize = 2 << 20;

/// One pass over a map. Keys must be visited in ascending order, and only their leaves are read. Its calls block.
pub struct Map<'a> {
    uploads: &'a Uploads,
    /// Where new objects go.
    folder: String,
    leaf_bytes: usize,
    root: Option<String>,
    passed: Vec<Leaf>,
    ahead: VecDeque<Leaf>,
    open: Option<Open>,
    is_changed: bool,
}

struct Leaf {
    first_key: Vec<u8>,
    object: String,
}

#[derive(Default)]
struct Open {
    /// None once it is changed.
    leaf: Option<Leaf>,
    old: Vec<u8>,
    /// The first old entry that is not below the key last visited.
    at: usize,
    /// The new leaf, which accounts for the old entries before `copied`.
    new: Vec<u8>,
    copied: usize,
}

impl<'a> Map<'a> {
    pub fn open(uploads: &'a Uploads, folder: String, root: Option<&String>, leaf_bytes: usize) -> Result<Self> {
        let leaves = root.map(|root| read(uploads, root)).transpose()?.unwrap_or_default();
        let leaf = |entry: Entry| Leaf {
            first_key: entry.key.to_vec(),
            object: String::from_utf8_lossy(entry.value).into_owned(),
        };
        let ahead = Entry::all(&leaves).map(leaf).collect();
        Ok(Self {
            uploads,
            folder,
            leaf_bytes,
            root: root.cloned(),
            passed: Vec::new(),
            ahead,
            open: None,
            is_changed: false,
        })
    }

    /// The keys on the store of a map that was just opened.
    pub fn objects(self) -> Vec<String> {
        self.ahead.into_iter().map(|leaf| leaf.object).chain(self.root).collect()
    }

    pub fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        let open = self.seek(key)?;
        Ok(Entry::first(&open.old[open.at..]).filter(|entry| entry.key == key).map(|entry| entry.value))
    }

    /// None removes the key. After this, the key cannot be visited again.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if self.get(key)? == value {
            return Ok(());
        }
        self.is_changed = true;
        let open = self.seek(key)?;
        open.leaf = None;
        open.new.extend_from_slice(&open.old[open.copied..open.at]);
        open.at += Entry::first(&open.old[open.at..]).filter(|entry| entry.key == key).map_or(0, Entry::size);
        open.copied = open.at;
        value.inspect(|value| entry::put(&mut open.new, key, value));
        self.write_leaves(false)
    }

    /// The root of the map as it is now. New objects are on the store after [`Uploads::flush`].
    pub fn finish(mut self) -> Result<Option<String>> {
        if !self.is_changed {
            return Ok(self.root);
        }
        self.close()?;
        let mut root = Vec::new();
        self.passed
            .iter()
            .chain(&self.ahead)
            .for_each(|leaf| entry::put(&mut root, &leaf.first_key, leaf.object.as_bytes()));
        (!root.is_empty()).then(|| write(self.uploads, &self.folder, &root)).transpose()
    }

    fn seek(&mut self, key: &[u8]) -> Result<&mut Open> {
        let reaches = |leaf: &Leaf| leaf.first_key.as_slice() <= key;
        if self.open.is_none() || self.ahead.front().is_some_and(reaches) {
            self.close()?;
            let skipped = self.ahead.partition_point(reaches).saturating_sub(1);
            self.passed.extend(self.ahead.drain(..skipped));
            let leaf = self.ahead.pop_front();
            let old = leaf.as_ref().map(|leaf| read(self.uploads, &leaf.object)).transpose()?.unwrap_or_default();
            self.open = Some(Open { leaf, old, ..Open::default() });
        }
        let open = self.open.as_mut().expect("it was just opened");
        open.at += Entry::all(&open.old[open.at..]).take_while(|entry| entry.key < key).map(Entry::size).sum::<usize>();
        Ok(open)
    }

    fn close(&mut self) -> Result<()> {
        if let Some(open) = self.open.as_mut().filter(|open| open.leaf.is_none()) {
            open.new.extend_from_slice(&open.old[open.copied..]);
            self.write_leaves(true)?;
        }
        self.passed.extend(self.open.take().and_then(|open| open.leaf));
        Ok(())
    }

    fn write_leaves(&mut self, is_last: bool) -> Result<()> {
        let Some(Open { new, .. }) = &mut self.open else { return Ok(()) };
        while let Some(first) = Entry::first(new).filter(|_| is_last || new.len() >= 2 * self.leaf_bytes) {
            let wanted = if new.len() < 2 * self.leaf_bytes { new.len() } else { self.leaf_bytes };
            let mut ends = Entry::all(new).scan(0, |end, entry| {
                *end += entry.size();
                Some(*end)
            });
            let end = ends.find(|&end| end >= wanted).unwrap_or(new.len());
            drop(ends);
            self.passed
                .push(Leaf { first_key: first.key.to_vec(), object: write(self.uploads, &self.folder, &new[..end])? });
            new.drain(..end);
        }
        Ok(())
    }
}

/// An object is LZ4 with its length in front. Its name ends in the checksum of its bytes.
fn write(uploads: &Uploads, folder: &str, entries: &[u8]) -> Result<String> {
    let bytes = lz4_flex::block::compress_prepend_size(entries);
    let key = format!("{folder}{:08x}-{:016x}", getrandom::u32().map_err(Error::bug)?, xxh3_64(&bytes));
    let mut upload = uploads.begin(&key);
    std::io::Write::write_all(&mut upload, &bytes).map_err(|error| upload.explain(Error::bug(error)))?;
    upload.finish().map(|_| key)
}

fn read(uploads: &Uploads, key: &str) -> Result<Vec<u8>> {
    let bytes = uploads.get(key)?.filter(|bytes| key.ends_with(&format!("{:016x}", xxh3_64(bytes))));
    bytes.and_then(|bytes| lz4_flex::block::decompress_size_prepended(&bytes).ok()).ok_or_else(|| {
        Error::data(format!("{} is gone or damaged", uploads.store().address(key)))
            .note("`segmill adopt` rebuilds the key index. Deleted keys and applied files must come from a backup.")
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::job::Location;
    use crate::store::Store;

    #[test]
    fn it_agrees_with_a_map_in_memory() {
        let (folder, runtime) = (tempfile::tempdir().unwrap(), tokio::runtime::Runtime::new().unwrap());
        let uploads =
            runtime.block_on(async { Uploads::new(&Store::open(&Location::Folder(folder.path().into())).await, 0) });
        let (mut random, mut model, mut root) =
            (fastrand::Rng::with_seed(4), BTreeMap::<[u8; 2], Vec<u8>>::new(), None);
        for round in 0..20 {
            let mut map = Map::open(&uploads, "map/".to_owned(), root.as_ref(), 300).unwrap();
            let (share, removals) = (random.f32().powi(3), if round % 9 == 8 { 1.0 } else { 0.3 });
            for key in (0..150u16).map(u16::to_be_bytes) {
                if random.f32() < share || removals == 1.0 {
                    assert_eq!(map.get(&key).unwrap(), model.get(&key).map(Vec::as_slice));
                    let value = (random.f32() >= removals).then(|| vec![random.u8(..2); random.usize(..3)]);
                    map.set(&key, value.as_deref()).unwrap();
                    model.remove(&key);
                    model.extend(value.map(|value| (key, value)));
                }
            }
            root = map.finish().unwrap();
            runtime.block_on(uploads.flush()).unwrap();
            assert_eq!(root.is_none(), model.is_empty());
        }
    }
}
