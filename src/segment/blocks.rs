//! Cuts a column's values into the blocks that Druid reads one at a time.

use super::indexed::List;

/// Druid decompresses into buffers of this size.
pub const MAX_BLOCK_BYTES: usize = 65_536;

#[derive(Clone, Copy, PartialEq)]
pub enum Codec {
    Lz4 = 0x01,
    Uncompressed = 0xff,
}

/// Values, and the way to lay a block of them out as bytes.
pub struct Blocks<'a, T, Pack> {
    pub values: &'a [T],
    pub per_block: usize,
    pub pack: Pack,
}

impl<T, Pack: Fn(&[T], &mut Vec<u8>)> Blocks<'_, T, Pack> {
    /// Every query pays to decompress, so LZ4 must save a fair share of a few sample blocks.
    pub fn codec(&self) -> Codec {
        const SAMPLES: usize = 4;
        let blocks = self.values.chunks(self.per_block);
        let (mut plain, mut compressed, mut block) = (0, 0, Vec::new());
        for values in blocks.clone().step_by(blocks.len().div_ceil(SAMPLES).max(1)) {
            block.clear();
            (self.pack)(values, &mut block);
            plain += block.len();
            compressed += lz4_flex::block::compress(&block).len();
        }
        if compressed * 10 < plain * 8 { Codec::Lz4 } else { Codec::Uncompressed }
    }

    pub fn write(&self, out: &mut Vec<u8>, codec: Codec) {
        let blocks = self.values.chunks(self.per_block);
        let mut list = List::new(out, blocks.len(), false);
        let mut block = Vec::new();
        for values in blocks {
            list.push(|out| match codec {
                Codec::Uncompressed => (self.pack)(values, out),
                Codec::Lz4 => {
                    block.clear();
                    (self.pack)(values, &mut block);
                    out.extend(lz4_flex::block::compress(&block));
                }
            });
        }
    }
}
