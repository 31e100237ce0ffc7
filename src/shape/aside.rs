//! All the rows of a flow, which can then be read any number of times.

use crate::error::Result;
use crate::schema::Schema;
use crate::spill::{Piece, Pile};
use crate::threads::Queue;
use crate::transform::{Flow, Sink};

pub struct SetAside<'a> {
    pile: Pile<'a>,
    pub pieces: Vec<Piece>,
}

impl<'a> SetAside<'a> {
    pub fn new(schema: &'a Schema, rows: Flow, memory: usize) -> Result<Self> {
        let pile = Pile::new(schema.fields(), memory);
        rows.drain(|pour| {
            let mut writer = pile.writer(1);
            pour(&mut |stored| writer.push(&stored, None).map(drop))?;
            writer.finish().map(drop)
        })?;
        Ok(Self { pieces: pile.take_pieces(), pile })
    }

    pub fn rows(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.rows as u64).sum()
    }

    pub fn read(&self, piece: &Piece, sink: Sink) -> Result<()> {
        self.pile.read(piece, None, sink)
    }

    pub fn read_row(&self, piece: u32, row: u32, sink: Sink) -> Result<()> {
        let piece = &self.pieces[piece as usize];
        self.pile.read(piece, Some(&(0..piece.rows).map(|own| own == row as usize).collect()), sink)
    }

    pub fn flow(&self) -> Flow<'_> {
        let pieces = Queue::new(self.pieces.iter().collect());
        Flow::shared(move |sink| std::iter::from_fn(|| pieces.next()).try_for_each(|piece| self.read(piece, sink)))
    }
}
