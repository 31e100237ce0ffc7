//! Sets of row numbers, in the portable Roaring format.
//!
//! The rows are sorted already, so they go straight to bytes. The `roaring` crate would allocate every container
//! first, and a column of many values has about as many containers as rows. The tests check against that crate.

const COOKIE: u32 = 12_346;
const COOKIE_WITH_RUNS: u16 = 12_347;
/// With runs, fewer containers than this have no table of offsets.
const LEAST_WITH_OFFSETS: usize = 4;
const MAX_ARRAY_ROWS: usize = 4096;
const BITSET_BYTES: usize = 8192;

/// Keeps its working memory from one bitmap to the next.
#[derive(Default)]
pub struct Writer {
    containers: Vec<Container>,
}

/// The rows that share their upper 16 bits.
struct Container {
    rows: usize,
    /// The number of runs, if those are the shortest form.
    runs: Option<usize>,
}

impl Writer {
    /// The rows must ascend.
    pub fn write(&mut self, out: &mut Vec<u8>, rows: &[u32]) {
        self.containers.clear();
        self.containers.extend(rows.chunk_by(|a, b| a >> 16 == b >> 16).map(Container::of));
        let (start, count) = (out.len(), self.containers.len());
        let has_runs = self.containers.iter().any(|container| container.runs.is_some());
        if has_runs {
            out.extend([COOKIE_WITH_RUNS, count as u16 - 1].map(u16::to_le_bytes).as_flattened());
            let flags = |eight: &[Container]| {
                eight.iter().rev().fold(0, |flags, one| flags << 1 | u8::from(one.runs.is_some()))
            };
            out.extend(self.containers.chunks(8).map(flags));
        } else {
            out.extend([COOKIE, count as u32].map(u32::to_le_bytes).as_flattened());
        }

        let (keys_at, has_offsets) = (out.len(), !has_runs || count >= LEAST_WITH_OFFSETS);
        out.resize(keys_at + count * if has_offsets { 8 } else { 4 }, 0);
        let mut rest = rows;
        for (position, container) in self.containers.iter().enumerate() {
            let rows = rest.split_off(..container.rows).expect("the containers share out the rows");
            let key_and_size = rows[0] >> 16 | (rows.len() as u32 - 1) << 16;
            out[keys_at + 4 * position..][..4].copy_from_slice(&key_and_size.to_le_bytes());
            if has_offsets {
                let offset = (out.len() - start) as u32;
                out[keys_at + 4 * (count + position)..][..4].copy_from_slice(&offset.to_le_bytes());
            }
            container.write(out, rows);
        }
    }
}

impl Container {
    fn of(rows: &[u32]) -> Self {
        let runs = 1 + rows.iter().zip(&rows[1..]).filter(|&(row, next)| row + 1 != *next).count();
        Self { rows: rows.len(), runs: (2 + 4 * runs < (2 * rows.len()).min(BITSET_BYTES)).then_some(runs) }
    }

    fn write(&self, out: &mut Vec<u8>, rows: &[u32]) {
        let low = |number: u32| (number as u16).to_le_bytes();
        if let Some(runs) = self.runs {
            out.extend(low(runs as u32));
            for run in rows.chunk_by(|row, next| row + 1 == *next) {
                out.extend([low(run[0]), low(run.len() as u32 - 1)].as_flattened());
            }
        } else if rows.len() <= MAX_ARRAY_ROWS {
            out.extend(rows.iter().flat_map(|&row| low(row)));
        } else {
            let mut bits = [0u8; BITSET_BYTES];
            rows.iter().for_each(|&row| bits[usize::from(row as u16) / 8] |= 1 << (row % 8));
            out.extend_from_slice(&bits);
        }
    }
}

#[cfg(test)]
mod tests {
    use roaring::RoaringBitmap;

    use super::*;

    #[test]
    fn the_bytes_are_those_of_the_roaring_crate() {
        let (mut random, mut writer) = (fastrand::Rng::with_seed(3), Writer::default());
        for _ in 0..20 {
            let mut rows = Vec::new();
            for key in (0..random.u32(1..12)).map(|key| key * 3) {
                let (count, step) = [(1, 1), (3, 1), (4, 1), (4096, 9), (4097, 9), (9000, 2), (9000, 1), (65_536, 1)]
                    [random.usize(..8)];
                let mut row = key << 16;
                rows.extend((0..count).map(|_| (row, row += random.u32(1..=step)).0));
            }
            let (mut ours, mut theirs) = (Vec::new(), Vec::new());
            writer.write(&mut ours, &rows);
            let mut bitmap = RoaringBitmap::from_sorted_iter(rows.iter().copied()).unwrap();
            bitmap.optimize();
            bitmap.serialize_into(&mut theirs).unwrap();
            assert!(ours == theirs, "{} rows", rows.len());
        }
    }
}
