//! Rows that are put aside, to be read again in the order they came.

use std::ops::Range;
use std::sync::Mutex;

use polars_arrow::bitmap::Bitmap;

use super::Spill;
use crate::error::Result;
use crate::format;
use crate::part::Part;
use crate::schema::Field;
use crate::threads;
use crate::transform::{PartBuilder, Pinner, Sink, Stored};
use crate::version::Format;

/// Each piece has its own dictionaries, so larger ones meet fewer new strings.
const MAX_PIECE_ROWS: usize = 4 << 20;

/// A piece, and a row in it.
pub type Address = (u32, u32);

pub struct Pile<'a> {
    fields: &'a [Field],
    piece_bytes: usize,
    spill: Spill,
    pieces: Mutex<Vec<Piece>>,
}

#[derive(Default)]
pub struct Piece {
    pub rows: usize,
    /// What these rows would need as a part that is being staged.
    pub staging_bytes: usize,
    place: Place,
}

#[derive(Default)]
enum Place {
    #[default]
    Nowhere,
    Memory(Part),
    Spilled(Range<u64>),
}

/// One thread's way onto a pile.
pub struct PileWriter<'p, 'a> {
    pile: &'p Pile<'a>,
    rows: PartBuilder<'a>,
    piece_bytes: usize,
    /// The numbers of its pieces. The last is being filled, unless it has no rows waiting.
    pieces: Vec<u32>,
}

impl<'a> Pile<'a> {
    /// Finished pieces may take `memory`, and those being filled a quarter as much again.
    pub fn new(fields: &'a [Field], memory: usize) -> Self {
        Self { fields, piece_bytes: memory / threads::count() / 4, spill: Spill::new(memory), pieces: Mutex::default() }
    }

    /// One of so many writers that the calling thread has open.
    pub fn writer(&self, among: usize) -> PileWriter<'_, 'a> {
        PileWriter {
            pile: self,
            rows: PartBuilder::new(self.fields),
            piece_bytes: self.piece_bytes / among,
            pieces: Vec::new(),
        }
    }

    /// Every piece, by number.
    pub fn take_pieces(&self) -> Vec<Piece> {
        std::mem::take(&mut self.pieces.lock().expect("no holder panics"))
    }

    /// Gives a piece's rows to a sink: the wanted ones, or all.
    pub fn read(&self, piece: &Piece, wanted: Option<&Bitmap>, sink: Sink) -> Result<()> {
        match &piece.place {
            Place::Nowhere => Ok(()),
            Place::Memory(part) => {
                let rows: Vec<u32> = match wanted {
                    Some(wanted) => wanted.true_idx_iter().map(|row| row as u32).collect(),
                    None => (0..piece.rows as u32).collect(),
                };
                rows.chunks(Pinner::FRAME_ROWS).try_for_each(|rows| sink(Stored::gather(part, self.fields, rows)))
            }
            Place::Spilled(range) => {
                let mut start = 0;
                format::read(Format::Parquet, self.spill.read(range.clone())?, self.fields, &mut |stored| {
                    let wanted = wanted.map(|wanted| wanted.clone().sliced(start, stored.rows()));
                    start += stored.rows();
                    sink(match wanted {
                        Some(wanted) => stored.filter(&wanted)?,
                        None => stored,
                    })
                })
            }
        }
    }
}

impl PileWriter<'_, '_> {
    /// Appends the listed rows, or all of them, and gives the address of the first. The others follow it.
    pub fn push(&mut self, stored: &Stored, rows: Option<&[usize]>) -> Result<Address> {
        if self.rows.rows() == 0 {
            let mut pieces = self.pile.pieces.lock().expect("no holder panics");
            self.pieces.push(pieces.len() as u32);
            pieces.push(Piece::default());
        }
        let first = (self.pieces[self.pieces.len() - 1], self.rows.rows() as u32);
        self.rows.append(stored, rows);
        self.rows.expect_to_fill(self.piece_bytes);
        if self.rows.rows() >= MAX_PIECE_ROWS || self.rows.bytes() >= self.piece_bytes {
            self.flush()?;
        }
        Ok(first)
    }

    /// Gives the numbers of the pieces that it wrote.
    pub fn finish(mut self) -> Result<Vec<u32>> {
        self.flush().map(|()| self.pieces)
    }

    fn flush(&mut self) -> Result<()> {
        let (Pile { fields, spill, pieces, .. }, rows) = (self.pile, self.rows.rows());
        let Some(&number) = self.pieces.last().filter(|_| rows > 0) else { return Ok(()) };
        let staging_bytes = self.rows.bytes();
        let part = std::mem::replace(&mut self.rows, PartBuilder::new(fields)).finish_unsorted();
        let place = if spill.admits(part.bytes()) {
            Place::Memory(part)
        } else {
            let mut bytes = Vec::new();
            format::write(Format::Parquet, &part, 0..rows, &mut bytes)?;
            Place::Spilled(spill.write(&bytes)?)
        };
        pieces.lock().expect("no holder panics")[number as usize] = Piece { rows, staging_bytes, place };
        Ok(())
    }
}
