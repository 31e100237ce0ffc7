//! Each member's rows, reduced to what clustering compares: a hash of the item, and the metrics.

use std::collections::BTreeMap;
use std::sync::Mutex;

use xxhash_rust::xxh3::xxh3_128;

use super::SetAside;
use super::interner::Interner;
use super::keys::Keys;
use crate::error::{Error, Result};
use crate::interval::{Calendar, Chunks, Interval};
use crate::job::Cluster;
use crate::spill::{Held, Spill};
use crate::threads::{self, Queue};
use crate::transform::{Cell, Flow, Stored};

/// What is kept of each member beside its rows.
const MEMBER_BYTES: usize = 300;
const HASH_BYTES: usize = 12;

/// Tells a row's member and item.
pub struct Splitter {
    members: Keys,
    items: Keys,
}

impl Splitter {
    pub fn new(cluster: &Cluster, calendar: Calendar) -> Self {
        let item: Vec<usize> = cluster.kept().filter(|column| !cluster.metrics.contains(column)).collect();
        Self {
            members: Keys::new(&cluster.input, &cluster.dimensions, calendar),
            items: Keys::new(&cluster.input, &item, calendar),
        }
    }

    #[inline]
    pub fn member(&mut self, stored: &Stored, row: usize) -> &[u8] {
        self.members.of(stored, row)
    }

    #[inline]
    fn item(&mut self, stored: &Stored, row: usize) -> [u8; HASH_BYTES] {
        *xxh3_128(self.items.of(stored, row)).to_le_bytes().first_chunk().expect("a hash is longer")
    }
}

pub struct Members<'a> {
    cluster: &'a Cluster,
    calendar: Calendar,
    memory: usize,
    spill: Spill,
    /// By what [`Splitter::member`] gives. A row is its item's hash, then for each metric whether it is null and its bits.
    rows: BTreeMap<Vec<u8>, Vec<Held>>,
}

/// One member's rows, in an order that depends only on their items.
pub struct Profile {
    pub rows: u64,
    /// Of which items it has, and which of their metrics are null.
    pub shape: u128,
    /// Every metric of every row, in 8 little-endian bytes each. Null is zero.
    pub values: Vec<u8>,
}

impl<'a> Members<'a> {
    pub fn collect(cluster: &'a Cluster, calendar: Calendar, rows: Flow, memory: usize) -> Result<Self> {
        let (spill, all) = (Spill::new(memory / 2), Mutex::new(BTreeMap::<Vec<u8>, Vec<Held>>::new()));
        let metrics: Vec<usize> = cluster.metrics.iter().map(|&column| cluster.input.fields_of(column).start).collect();
        let room = memory / 8 / rows.threads;
        let hand_over = |members: &Interner, lists: &mut [Vec<u8>]| {
            let mut all = all.lock().expect("no holder panics");
            for (number, list) in lists.iter_mut().enumerate().filter(|(_, list)| !list.is_empty()) {
                all.entry(members.get(number).to_vec()).or_default().push(spill.hold(list.clone())?);
                list.clear();
            }
            if all.len() * MEMBER_BYTES > memory / 4 {
                return Err(Error::usage(format!("{} members are too many to cluster within --memory", all.len()))
                    .note("Raise it, load fewer chunks at once, or cluster dimensions with fewer values."));
            }
            Ok(())
        };
        rows.drain(|pour| {
            let (mut splitter, mut members) = (Splitter::new(cluster, calendar), Interner::default());
            let (mut lists, mut bytes) = (Vec::<Vec<u8>>::new(), 0);
            pour(&mut |stored| {
                for row in 0..stored.rows() {
                    let number = members.number(splitter.member(&stored, row));
                    if number == lists.len() {
                        lists.push(Vec::new());
                    }
                    let list = &mut lists[number];
                    list.extend(splitter.item(&stored, row));
                    for &field in &metrics {
                        let (is_null, bits) = match stored.columns[field].cell(row) {
                            Cell::Long(value) => (0, value as u64),
                            Cell::Double(value) => (0, value.to_bits()),
                            _ => (1, 0),
                        };
                        list.push(is_null);
                        list.extend(bits.to_le_bytes());
                    }
                }
                bytes += stored.rows() * row_bytes(cluster);
                if bytes >= room {
                    bytes = 0;
                    hand_over(&members, &mut lists)?;
                }
                Ok(())
            })?;
            hand_over(&members, &mut lists)
        })?;
        Ok(Self { cluster, calendar, memory, rows: all.into_inner().expect("no holder panics"), spill })
    }

    /// Visits each member in order, so chunk by chunk. `rows` are read again only to name a duplicate.
    pub fn each(&self, rows: &SetAside, mut visit: impl FnMut(Interval, &[u8], Profile) -> Result<()>) -> Result<()> {
        let (members, mut chunks) = (self.rows.iter().collect::<Vec<_>>(), Chunks::new(self.calendar));
        // Threads sort a batch of members, and visiting them in order keeps the outcome the same on every run.
        let mut rest = &members[..];
        while !rest.is_empty() {
            let mut room = self.memory / 16;
            let fits =
                |(_, lists): &&(_, &Vec<Held>)| room.checked_sub(length(lists)).inspect(|left| room = *left).is_some();
            let batch = rest.split_off(..rest.iter().take_while(fits).count().max(1)).expect("it is no longer");
            let (queue, profiles) = (Queue::new(batch.to_vec()), Mutex::new(BTreeMap::new()));
            threads::on_each(threads::count(), || {
                while let Some((member, lists)) = queue.next() {
                    let profile = self.profile(member, lists, rows)?;
                    profiles.lock().expect("no holder panics").insert(member, profile);
                }
                Ok(())
            })?;
            for (member, profile) in profiles.into_inner().expect("no holder panics") {
                let start = i64::from_be_bytes(*member.first_chunk().expect("it starts with its chunk"));
                visit(chunks.of(start), member, profile)?;
            }
        }
        Ok(())
    }

    fn profile(&self, member: &[u8], lists: &[Held], all: &SetAside) -> Result<Profile> {
        if length(lists) > self.memory / 8 {
            return Err(Error::usage("one member has too many rows in a chunk to cluster within --memory")
                .note("Raise it, cluster more dimensions, or use a finer granularity."));
        }
        let lists = lists.iter().map(|list| self.spill.fetch(list)).collect::<Result<Vec<_>>>()?;
        let start = |row: &[u8]| u64::from_be_bytes(*row.first_chunk().expect("it starts with a hash"));
        let mut rows: Vec<(u64, &[u8])> = lists
            .iter()
            .flat_map(|list| list.chunks_exact(row_bytes(self.cluster)))
            .map(|row| (start(row), row))
            .collect();
        rows.sort_unstable();
        if let Some(pair) =
            rows.windows(2).find(|pair| pair[0].0 == pair[1].0 && pair[0].1[..HASH_BYTES] == pair[1].1[..HASH_BYTES])
        {
            return Err(self.duplicate(member, &pair[0].1[..HASH_BYTES], all)?);
        }
        let (mut shape, mut values) = (Vec::with_capacity(rows.len() * 16), Vec::with_capacity(rows.len() * 8));
        for (_, row) in &rows {
            shape.extend_from_slice(&row[..HASH_BYTES]);
            for [is_null, bits @ ..] in row[HASH_BYTES..].as_chunks::<9>().0 {
                shape.push(*is_null);
                values.extend_from_slice(bits);
            }
        }
        Ok(Profile { rows: rows.len() as u64, shape: xxh3_128(&shape), values })
    }

    fn duplicate(&self, member: &[u8], item: &[u8], all: &SetAside) -> Result<Error> {
        let (Cluster { input, dimensions, .. }, mut splitter) =
            (self.cluster, Splitter::new(self.cluster, self.calendar));
        let mut found = Vec::new();
        for piece in &all.pieces {
            all.read(piece, &mut |stored| {
                for row in 0..stored.rows() {
                    if found.len() < 2 && splitter.member(&stored, row) == member && splitter.item(&stored, row) == item
                    {
                        found.push(stored.describe(input, dimensions.iter().copied().chain(self.cluster.kept()), row));
                    }
                }
                Ok(())
            })?;
        }
        Ok(Error::data(format!("two rows are of one member and one item:\n{}", found.join("\n")))
            .note("Pin the column that tells them apart, or keep one with `key` and `latest_by`."))
    }
}

fn row_bytes(cluster: &Cluster) -> usize {
    HASH_BYTES + 9 * cluster.metrics.len()
}

fn length(lists: &[Held]) -> usize {
    lists.iter().map(Held::length).sum()
}
