//! Sets of row numbers, in the portable Roaring format.

use roaring::RoaringBitmap;

/// The rows must ascend.
pub fn write(out: &mut Vec<u8>, rows: &[u32]) {
    let mut bitmap = RoaringBitmap::from_sorted_iter(rows.iter().copied()).expect("rows ascend");
    bitmap.optimize();
    bitmap.serialize_into(out).expect("memory takes every write");
}
