//! Some columns of a row as bytes that sort by chunk first.

use crate::interval::{Calendar, Chunks};
use crate::schema::Schema;
use crate::transform::Stored;
use crate::transform::key::Encoder;

/// A key begins with the start of its chunk.
pub const CHUNK_BYTES: usize = 8;

pub struct Keys {
    encoder: Encoder,
    chunks: Chunks,
    bytes: Vec<u8>,
}

impl Keys {
    pub fn new(schema: &Schema, columns: &[usize], calendar: Calendar) -> Self {
        Self { encoder: Encoder::key(schema, columns), chunks: Chunks::new(calendar), bytes: Vec::new() }
    }

    #[inline]
    pub fn of(&mut self, stored: &Stored, row: usize) -> &[u8] {
        self.bytes.clear();
        self.bytes.extend(self.chunks.of(stored.times()[row]).start.to_be_bytes());
        self.encoder.write(stored, row, &mut self.bytes);
        &self.bytes
    }
}
