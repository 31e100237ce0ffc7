//! The rule that picks one row for a key.

use crate::schema::Op;
use crate::spill::entry::{put_number, take_number};

/// Where a row comes from, in the order of arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    /// A staged file, or the memory of a delete.
    Stored,
    /// A staged file of a chunk under repair. The row goes unless the source still has its key.
    Suspect,
    Change,
    /// The source, in a repair. It wins whatever its version.
    Repair,
}

/// What the sorter holds of a row, before its version.
#[derive(Debug, Clone, Copy)]
pub struct Mark {
    pub origin: Origin,
    pub op: Op,
    /// A delete with no version. It follows whatever came before it.
    pub is_blind: bool,
    /// Among the run's files. Zero is none.
    pub file: u32,
    /// Its place in its file, or else a hash of its content.
    pub tie: u64,
    /// Where the whole row was put aside.
    pub piece: u32,
    pub row: u32,
    /// In an upsert, the start of its chunk, if it has a time.
    pub chunk: Option<i64>,
    /// A bit for each `keep` column that it leaves null.
    pub omitted: u32,
}

impl Mark {
    const IS_BLIND: u8 = 1 << 4;
    const HAS_CHUNK: u8 = 1 << 5;
    const HAS_OMITTED: u8 = 1 << 6;

    /// There is one for every row, so what it does not need is left out.
    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        let flag = |flag: u8, is_set: bool| flag * u8::from(is_set);
        let flags = flag(Self::IS_BLIND, self.is_blind)
            | flag(Self::HAS_CHUNK, self.chunk.is_some())
            | flag(Self::HAS_OMITTED, self.omitted != 0);
        out.push(self.origin as u8 | (self.op as u8) << 2 | flags);
        for number in [self.tie, self.file.into(), self.piece.into(), self.row.into()] {
            put_number(out, number);
        }
        self.chunk.inspect(|chunk| out.extend_from_slice(&chunk.to_le_bytes()));
        if self.omitted != 0 {
            out.extend_from_slice(&self.omitted.to_le_bytes());
        }
    }

    /// Also gives the version that follows it.
    #[inline]
    pub fn read(mut bytes: &[u8]) -> (Self, &[u8]) {
        fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
            let (taken, rest) = bytes.split_first_chunk().expect("a mark was written");
            *bytes = rest;
            *taken
        }
        let [flags] = take(&mut bytes);
        let mut number = || take_number(&mut bytes).expect("a mark was written");
        let mark = Self {
            origin: [Origin::Stored, Origin::Suspect, Origin::Change, Origin::Repair][usize::from(flags & 3)],
            op: Op::ALL[usize::from(flags >> 2 & 3)],
            is_blind: flags & Self::IS_BLIND != 0,
            tie: number(),
            file: number() as u32,
            piece: number() as u32,
            row: number() as u32,
            chunk: (flags & Self::HAS_CHUNK != 0).then(|| i64::from_le_bytes(take(&mut bytes))),
            omitted: if flags & Self::HAS_OMITTED != 0 { u32::from_le_bytes(take(&mut bytes)) } else { 0 },
        };
        (mark, bytes)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate<'a> {
    pub mark: Mark,
    /// None in a full load, which ranks below every change whatever its stamps say.
    pub version: Option<&'a [u8]>,
    /// Greater for a later file.
    pub file_order: &'a [u8],
}

impl<'a> Candidate<'a> {
    pub fn is_incoming(&self) -> bool {
        self.mark.origin >= Origin::Change
    }

    /// What is remembered of a delete: whether it was blind, its version, and its file.
    pub fn tombstone(&self) -> Vec<u8> {
        let version = self.version.unwrap_or_default();
        [&[u8::from(self.mark.is_blind)][..], &(version.len() as u32).to_le_bytes(), version, self.file_order].concat()
    }

    pub fn from_tombstone(bytes: &'a [u8]) -> Option<Self> {
        let ([is_blind, length @ ..], rest) = bytes.split_first_chunk::<5>()?;
        let (version, file_order) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let (origin, op, is_blind) = (Origin::Stored, Op::Delete, *is_blind == 1);
        let mark = Mark { origin, op, is_blind, file: 0, tie: 0, piece: 0, row: 0, chunk: None, omitted: 0 };
        Some(Self { mark, version: Some(version), file_order })
    }
}

/// Puts a key's candidates in order, so that the winner is last.
pub fn rank(candidates: &mut [Candidate]) {
    if candidates.len() == 1 {
        return;
    }
    candidates.sort_by_key(|&Candidate { mark, file_order, .. }| (file_order, mark.origin, mark.tie));
    let mut greatest = None;
    for candidate in candidates.iter_mut() {
        greatest = greatest.max(candidate.version);
        if candidate.mark.is_blind {
            candidate.version = greatest;
        }
    }
    // The sort is stable, so equal versions stay in the order of arrival.
    candidates.sort_by_key(|candidate| (candidate.mark.origin == Origin::Repair, candidate.version));
}
