//! Finds the members that agree, and keeps one member's rows for each such group.
//!
//! Members are taken in order. Each joins a group whose leader is close enough to it in every value, or leads a new one.

use std::collections::{BTreeMap, HashMap, HashSet};

use polars_arrow::bitmap::Bitmap;
use serde::Serialize;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::SetAside;
use super::keys::CHUNK_BYTES;
use super::members::{Members, Profile, Splitter};
use crate::error::Result;
use crate::interval::{Calendar, Interval};
use crate::job::Cluster;
use crate::schema::Kind;
use crate::spill::{Held, Spill};
use crate::threads::Queue;
use crate::transform::key::Encoder;
use crate::transform::{Cell, Flow, Pinner, Stored, StoredColumn};

/// So many bytes of a leader's values stay in memory, which is enough to rule out nearly every stranger.
const HEAD_BYTES: usize = 128;

#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Summary {
    pub rows_in: u64,
    pub rows_out: u64,
    /// Summed over the chunks.
    pub groups: u64,
    pub mapping_rows: u64,
    /// The largest share by which a stored value differs from a member's own.
    pub worst_error: f64,
}

impl Summary {
    pub fn plus(self, other: Self) -> Self {
        Self {
            rows_in: self.rows_in + other.rows_in,
            rows_out: self.rows_out + other.rows_out,
            groups: self.groups + other.groups,
            mapping_rows: self.mapping_rows + other.mapping_rows,
            worst_error: self.worst_error.max(other.worst_error),
        }
    }
}

pub struct Mapping {
    /// In the columns of [`Cluster::mapping`].
    pub members: Vec<Stored>,
    pub summary: Summary,
}

pub fn cluster<'a>(cluster: &'a Cluster, calendar: Calendar, rows: Flow, memory: usize) -> Result<(Flow<'a>, Mapping)> {
    let rows = SetAside::new(&cluster.input, rows, memory / 4)?;
    let groups = find(cluster, calendar, &rows, &[cluster.tolerance], memory)?.remove(0);
    let mapping = Mapping { members: groups.mapping(cluster), summary: groups.summary() };
    let leaders: foldhash::HashMap<Vec<u8>, (String, i64)> = groups
        .groups
        .iter()
        .map(|group| (group.members[0].clone(), (group.key(), group.members.len() as i64)))
        .collect();

    let pieces = Queue::new((0..rows.pieces.len()).collect());
    let rows = Flow::shared(move |sink| {
        let mut splitter = Splitter::new(cluster, calendar);
        while let Some(piece) = pieces.next() {
            rows.read(&rows.pieces[piece], &mut |stored| {
                let groups: Vec<_> = (0..stored.rows()).map(|row| leaders.get(splitter.member(&stored, row))).collect();
                let kept = stored.filter(&Bitmap::from_trusted_len_iter(groups.iter().map(Option::is_some)))?;
                let fields = (!cluster.input.has_time).then_some(0).into_iter();
                let fields = fields.chain(cluster.kept().flat_map(|column| cluster.input.fields_of(column)));
                let mut columns: Vec<StoredColumn> = fields.map(|field| kept.columns[field].clone()).collect();
                let groups = groups.iter().flatten();
                columns.push(StoredColumn::from_cells(
                    Kind::String,
                    groups.clone().map(|(key, _)| Cell::String(key.into())),
                ));
                columns.push(StoredColumn::from_cells(Kind::Long, groups.map(|&&(_, members)| Cell::Long(members))));
                sink(Stored { columns })
            })?;
        }
        Ok(())
    });
    Ok((rows, mapping))
}

/// What clustering would give at each of these tolerances.
pub fn try_tolerances(
    cluster: &Cluster,
    calendar: Calendar,
    rows: &SetAside,
    tolerances: &[f64],
    memory: usize,
) -> Result<Vec<Summary>> {
    Ok(find(cluster, calendar, rows, tolerances, memory)?.iter().map(Groups::summary).collect())
}

fn find(
    cluster: &Cluster,
    calendar: Calendar,
    rows: &SetAside,
    tolerances: &[f64],
    memory: usize,
) -> Result<Vec<Groups>> {
    let members = Members::collect(cluster, calendar, rows.flow(), memory / 4 * 3)?;
    let kinds: Vec<Kind> = cluster.metrics.iter().map(|&column| cluster.input.columns[column].field().kind).collect();
    let mut all: Vec<Groups> = tolerances
        .iter()
        .map(|&tolerance| Groups::new(tolerance, kinds.clone(), memory / 8 / tolerances.len()))
        .collect();
    members.each(rows, |chunk, member, profile| {
        all.iter_mut().try_for_each(|groups| groups.place(chunk, member, &profile))
    })?;
    Ok(all)
}

struct Group {
    /// In order, and so the leader first.
    members: Vec<Vec<u8>>,
    rows: u64,
}

impl Group {
    /// A hash of its members and nothing else, so that one key means one set at all times. Stored mappings depend on it.
    fn key(&self) -> String {
        let mut hash = Xxh3::new();
        self.members.iter().for_each(|member| hash.update(&member[CHUNK_BYTES..]));
        format!("{:032x}", hash.digest128())
    }
}

struct Leader {
    head: Vec<u8>,
    values: Held,
}

struct Groups {
    tolerance: f64,
    kinds: Vec<Kind>,
    groups: Vec<Group>,
    worst_error: f64,
    /// The group of each chunk, shape and hash of values that some member has had.
    equal: HashMap<(Interval, u128, u128), usize>,
    /// By chunk, shape, size and group, so that only leaders of about a member's size are tried.
    leaders: BTreeMap<(Interval, u128, u64, usize), Leader>,
    spill: Spill,
}

impl Groups {
    fn new(tolerance: f64, kinds: Vec<Kind>, memory: usize) -> Self {
        let spill = Spill::new(memory);
        Self {
            tolerance,
            kinds,
            groups: Vec::new(),
            worst_error: 0.0,
            equal: HashMap::new(),
            leaders: BTreeMap::new(),
            spill,
        }
    }

    fn place(&mut self, chunk: Interval, member: &[u8], profile: &Profile) -> Result<()> {
        let identity = (chunk, profile.shape, xxh3_128(&profile.values));
        let number = match self.equal.get(&identity) {
            Some(&number) => number,
            None if self.tolerance == 0.0 => self.groups.len(),
            None => self.join_or_lead(chunk, profile)?,
        };
        self.equal.insert(identity, number);
        if number == self.groups.len() {
            self.groups.push(Group { members: Vec::new(), rows: profile.rows });
        }
        self.groups[number].members.push(member.to_vec());
        Ok(())
    }

    fn join_or_lead(&mut self, chunk: Interval, Profile { shape, values, .. }: &Profile) -> Result<usize> {
        // A leader's size is within the tolerance of this one, as each of its values is. Sizes sort as their bits do.
        let size: f64 = self.numbers(values).map(|(bits, kind)| number(bits, kind).abs()).sum();
        let bound = |factor: f64, group| (chunk, *shape, (size * factor).max(0.0).to_bits(), group);
        let margin = self.tolerance + 1e-6;
        for (&(.., group), leader) in self.leaders.range(bound(1.0 - margin, 0)..=bound(1.0 + margin, usize::MAX)) {
            if self.error(&leader.head, values).is_some()
                && let Some(error) = self.error(&self.spill.fetch(&leader.values)?, values)
            {
                self.worst_error = self.worst_error.max(error);
                return Ok(group);
            }
        }
        let leader =
            Leader { head: values[..values.len().min(HEAD_BYTES)].to_vec(), values: self.spill.hold(values.clone())? };
        self.leaders.insert(bound(1.0, self.groups.len()), leader);
        Ok(self.groups.len())
    }

    /// The largest share by which the stored values would differ from a member's own, unless it is past the tolerance.
    fn error(&self, stored: &[u8], own: &[u8]) -> Option<f64> {
        self.numbers(stored).zip(self.numbers(own)).try_fold(0.0, |worst: f64, ((stored, kind), (own, _))| {
            let difference = match kind {
                Kind::Long => (stored as i64).abs_diff(own as i64) as f64,
                _ => (number(stored, kind) - number(own, kind)).abs(),
            };
            let error = if difference == 0.0 { 0.0 } else { difference / number(own, kind).abs() };
            (error <= self.tolerance).then(|| worst.max(error))
        })
    }

    fn numbers<'v>(&'v self, values: &'v [u8]) -> impl Iterator<Item = (u64, Kind)> + 'v {
        values.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).zip(self.kinds.iter().copied().cycle())
    }

    /// Each set of members once, though several chunks may have it.
    fn distinct(&self) -> Vec<(String, &Group)> {
        let mut seen = HashSet::new();
        self.groups.iter().map(|group| (group.key(), group)).filter(|(key, _)| seen.insert(key.clone())).collect()
    }

    fn summary(&self) -> Summary {
        Summary {
            rows_in: self.groups.iter().map(|group| group.rows * group.members.len() as u64).sum(),
            rows_out: self.groups.iter().map(|group| group.rows).sum(),
            groups: self.groups.len() as u64,
            mapping_rows: self.distinct().iter().map(|(_, group)| group.members.len() as u64).sum(),
            worst_error: self.worst_error,
        }
    }

    fn mapping(&self, cluster: &Cluster) -> Vec<Stored> {
        let (groups, dimensions) = (self.distinct(), Encoder::key(&cluster.input, &cluster.dimensions));
        let pairs: Vec<(&str, &[u8])> = groups
            .iter()
            .flat_map(|(key, group)| group.members.iter().map(|member| (key.as_str(), &member[CHUNK_BYTES..])))
            .collect();
        let stored = |pairs: &[(&str, &[u8])]| {
            let mut columns = vec![
                StoredColumn::from_cells(Kind::Long, pairs.iter().map(|_| Cell::Long(0))),
                StoredColumn::from_cells(Kind::String, pairs.iter().map(|&(key, _)| Cell::String(key.into()))),
            ];
            columns.extend(dimensions.columns(cluster.input.fields(), pairs.iter().map(|&(_, member)| member)));
            Stored { columns }
        };
        pairs.chunks(Pinner::FRAME_ROWS).map(stored).collect()
    }
}

fn number(bits: u64, kind: Kind) -> f64 {
    if kind == Kind::Long { bits as i64 as f64 } else { f64::from_bits(bits) }
}
