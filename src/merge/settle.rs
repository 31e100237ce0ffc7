//! Picks each key's winner, and reads the winners back.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use polars_arrow::bitmap::{Bitmap, MutableBitmap};

use super::candidate::{Candidate, Mark, Origin, rank};
use super::{Map, Merge};
use crate::error::{Error, Result};
use crate::schema::Op;
use crate::spill::{Address, Piece, Sorter};
use crate::threads::{self, Queue};
use crate::transform::{Cell, Flow, Sink, Stored, StoredColumn};

/// The maps of an upsert.
pub struct Maps<'a> {
    /// None when the time is part of the key.
    pub locations: Option<Map<'a>>,
    pub deleted: Map<'a>,
}

pub struct Winners<'a> {
    merge: Merge<'a>,
    pieces: Queue<(u32, Piece, Bitmap)>,
    /// Values that winners take over from older rows, with their fields.
    inherited: BTreeMap<Address, Vec<(usize, Cell<'static>)>>,
    /// Changes that lost to another of their key.
    pub superseded: u64,
    pub updates_of_unknown_keys: u64,
}

/// For a row that has lost, the `keep` columns that it passes on, and to whom.
type Heirs = BTreeMap<Address, Vec<(usize, Address)>>;

/// The outcome for one sorter's keys.
struct Picked {
    /// For each piece, the rows that won.
    wins: Vec<Bitmap>,
    heirs: Heirs,
    superseded: u64,
    updates_of_unknown_keys: u64,
}

impl Picked {
    fn join(mut self, other: Self) -> Self {
        self.wins.iter_mut().zip(&other.wins).for_each(|(wins, more)| *wins = &*wins | more);
        self.heirs.extend(other.heirs);
        self.superseded += other.superseded;
        self.updates_of_unknown_keys += other.updates_of_unknown_keys;
        self
    }
}

impl<'a> Merge<'a> {
    pub fn settle(mut self, maps: Option<&mut Maps>) -> Result<Winners<'a>> {
        let pieces = self.pile.take_pieces();
        let (sorters, picks) = (std::mem::take(&mut self.sorters), Mutex::new(Vec::new()));
        let (threads, sorters, maps) = (sorters.len(), Queue::new(sorters), Mutex::new(maps));
        threads::on_each(threads, || {
            let maps = maps.lock().expect("no holder panics").take();
            let picked = self.pick(&sorters.next().expect("each thread has one"), &pieces, maps)?;
            picks.lock().expect("no holder panics").push(picked);
            Ok(())
        })?;
        let picks = picks.into_inner().expect("no holder panics").into_iter();
        let Picked { wins, heirs, superseded, updates_of_unknown_keys } =
            picks.reduce(Picked::join).expect("there is a sorter");

        let inherited = self.collect_bequests(&pieces, &heirs)?;
        let pieces = pieces.into_iter().zip(wins).zip(0..).map(|((piece, wins), number)| (number, piece, wins));
        let pieces = Queue::new(pieces.filter(|(_, _, wins)| wins.set_bits() > 0).collect());
        Ok(Winners { merge: self, pieces, inherited, superseded, updates_of_unknown_keys })
    }

    fn pick(&self, sorter: &Sorter, pieces: &[Piece], mut maps: Option<&mut Maps>) -> Result<Picked> {
        let mut wins: Vec<MutableBitmap> =
            pieces.iter().map(|piece| MutableBitmap::from_len_zeroed(piece.rows)).collect();
        let mut heirs = Heirs::new();
        let (mut superseded, mut updates_of_unknown_keys, mut tombstone) = (0, 0, Vec::new());
        self.groups(sorter, |key, candidates| {
            let mut candidates: Vec<Candidate> = candidates;
            let held = candidates.iter().find(|candidate| !candidate.is_incoming()).copied();
            let changes = candidates.iter().filter(|candidate| candidate.is_incoming()).count();
            let is_unordered = |one: &Candidate| one.is_incoming() && one.mark.is_blind && one.mark.file == 0;
            if candidates.iter().any(is_unordered)
                && candidates.iter().any(|one| one.is_incoming() && one.mark.op != Op::Delete)
            {
                return Err(Error::data(format!(
                    "the key {} has a row and a delete with a null `latest_by`, in no known order",
                    self.describe(key)
                ))
                .note("Give deletes a `latest_by` value too."));
            }
            let is_affected = changes > 0 || held.is_some_and(|held| held.mark.origin == Origin::Suspect);
            let mut maps = maps.as_deref_mut().filter(|_| is_affected);
            tombstone.clear();
            if let Some(maps) = maps.as_deref_mut().filter(|_| held.is_none()) {
                tombstone.extend(maps.deleted.get(key)?.unwrap_or_default());
            }
            candidates.extend(Candidate::from_tombstone(&tombstone));
            rank(&mut candidates);

            let (&winner, losers) = candidates.split_last().expect("a group has a row");
            let is_deleted = winner.mark.op == Op::Delete || winner.mark.origin == Origin::Suspect;
            superseded += (changes - usize::from(winner.is_incoming())) as u64;
            updates_of_unknown_keys += u64::from(candidates.iter().all(|candidate| candidate.mark.op == Op::Update));
            if !is_deleted {
                wins[winner.mark.piece as usize].set(winner.mark.row as usize, true);
                bequests(winner.mark, losers)
                    .for_each(|(column, donor)| heirs.entry(donor).or_default().push((column, address(winner.mark))));
            }

            let Some(Maps { locations, deleted }) = maps else { return Ok(()) };
            if is_deleted || !tombstone.is_empty() {
                deleted.set(key, is_deleted.then(|| winner.tombstone()).as_deref())?;
            }
            let chunk = winner.mark.chunk.filter(|_| !is_deleted);
            match locations.as_mut().filter(|_| chunk != held.and_then(|held| held.mark.chunk)) {
                Some(locations) => locations.set(key, chunk.map(i64::to_le_bytes).as_ref().map(|bytes| &bytes[..])),
                None => Ok(()),
            }
        })?;
        Ok(Picked {
            wins: wins.into_iter().map(MutableBitmap::freeze).collect(),
            heirs,
            superseded,
            updates_of_unknown_keys,
        })
    }

    fn collect_bequests(
        &self,
        pieces: &[Piece],
        heirs: &Heirs,
    ) -> Result<BTreeMap<Address, Vec<(usize, Cell<'static>)>>> {
        let mut inherited = BTreeMap::<Address, Vec<_>>::new();
        for (piece, number) in
            pieces.iter().zip(0..).filter(|&(_, number)| heirs.range((number, 0)..(number + 1, 0)).next().is_some())
        {
            let mut start = 0;
            self.pile.read(piece, None, &mut |stored| {
                let end = start + stored.rows() as u32;
                for (&(_, row), heirs) in heirs.range((number, start)..(number, end)) {
                    for &(column, heir) in heirs {
                        let cell =
                            |field: usize| (field, stored.columns[field].cell((row - start) as usize).into_owned());
                        inherited.entry(heir).or_default().extend(self.kept[column].clone().map(cell));
                    }
                }
                start = end;
                Ok(())
            })?;
        }
        Ok(inherited)
    }
}

fn address(mark: Mark) -> Address {
    (mark.piece, mark.row)
}

/// For each `keep` column that the winner omits, the latest row since the last delete that has it.
fn bequests(winner: Mark, losers: &[Candidate]) -> impl Iterator<Item = (usize, Address)> {
    // A repair takes the source's row as it is, and a stored row has had its turn.
    let omitted = if winner.origin == Origin::Change { winner.omitted } else { 0 };
    (0..(u32::BITS - omitted.leading_zeros()) as usize).filter(move |column| omitted >> column & 1 == 1).filter_map(
        |column| {
            let mut earlier = losers.iter().rev().map(|loser| loser.mark).take_while(|mark| mark.op != Op::Delete);
            Some((column, address(earlier.find(|mark| mark.omitted >> column & 1 == 0)?)))
        },
    )
}

impl<'a> Winners<'a> {
    pub fn flow(self) -> Flow<'a> {
        Flow::shared(move |sink| self.pour(sink))
    }

    fn pour(&self, sink: Sink) -> Result<()> {
        while let Some((number, piece, wins)) = self.pieces.next() {
            let mut rows = wins.true_idx_iter().map(|row| row as u32);
            self.merge.pile.read(&piece, Some(&wins), &mut |mut stored| {
                if !self.inherited.is_empty() {
                    let rows: Vec<u32> = rows.by_ref().take(stored.rows()).collect();
                    self.inherit(&mut stored, number, &rows);
                }
                sink(stored)
            })?;
        }
        Ok(())
    }

    /// `rows` says where in the piece each of the stored rows is.
    fn inherit(&self, stored: &mut Stored, piece: u32, rows: &[u32]) {
        let mut by_field = BTreeMap::<usize, HashMap<usize, &Cell>>::new();
        for (position, &row) in rows.iter().enumerate() {
            for (field, cell) in self.inherited.get(&(piece, row)).into_iter().flatten() {
                by_field.entry(*field).or_default().insert(position, cell);
            }
        }
        for (field, cells) in by_field {
            let cell = |row| cells.get(&row).map_or_else(|| stored.columns[field].cell(row), |&cell| cell.clone());
            let patched =
                StoredColumn::from_cells(self.merge.job.pinned.fields()[field].kind, (0..stored.rows()).map(cell));
            stored.columns[field] = patched;
        }
    }
}
