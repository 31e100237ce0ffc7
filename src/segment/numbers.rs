//! Long and double columns.

use foldhash::HashMap;
use polars_arrow::array::{Array, PrimitiveArray};
use polars_arrow::types::NativeType;

use super::blocks::{Blocks, MAX_BLOCK_BYTES};
use super::{bitmap, int, little_endian, put_descriptor, put_sized};
use crate::schema::Kind;

/// The widths, in bits, that Druid can unpack.
const WIDTHS: [u32; 12] = [1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 56];
const MAX_TABLE_ENTRIES: usize = 256;
/// Druid reads a packed value with one wide load, which may reach past it.
const PADDING: usize = 4;

pub fn write_doubles(out: &mut Vec<u8>, array: &PrimitiveArray<f64>) {
    put_descriptor(out, Kind::Double, little_endian("doubleV2"));
    put_sized(out, |out| write_plain(out, array.values()));
    write_nulls(out, array);
}

pub fn write_longs(out: &mut Vec<u8>, array: &PrimitiveArray<i64>) {
    put_descriptor(out, Kind::Long, little_endian("longV2"));
    put_sized(out, |out| write_narrowest(out, array.values()));
    write_nulls(out, array);
}

fn write_nulls(out: &mut Vec<u8>, array: &dyn Array) {
    if let Some(validity) = array.validity().filter(|_| array.has_nulls()) {
        let rows: Vec<u32> = (!validity).true_idx_iter().map(|row| row as u32).collect();
        put_sized(out, |out| bitmap::Writer::default().write(out, &rows));
    }
}

fn write_narrowest(out: &mut Vec<u8>, values: &[i64]) {
    let (least, most) = values.iter().fold((i64::MAX, i64::MIN), |(least, most), &v| (least.min(v), most.max(v)));
    let delta_width = width_for(most.abs_diff(least));
    // Whole bytes are as quick to read as anything, and a table would have to look every value up.
    let table = if delta_width.is_some_and(|width| width <= 8) { None } else { table(values) };
    match (table, delta_width) {
        (Some((entries, positions)), _) => {
            let mut header = vec![1, 1];
            header.extend(int(entries.len()));
            header.extend(entries.iter().flat_map(|entry| entry.to_be_bytes()));
            let width = width_for(entries.len() as u64 - 1).expect("a table is small");
            write_packed(out, &positions, &header, width, u64::from);
        }
        (None, Some(width)) => {
            let header = [&[0, 1][..], &least.to_be_bytes(), &width.to_be_bytes()].concat();
            write_packed(out, values, &header, width, |value| value.wrapping_sub(least) as u64);
        }
        (None, None) => write_plain(out, values),
    }
}

fn width_for(largest: u64) -> Option<u32> {
    WIDTHS.into_iter().find(|width| largest >> width == 0)
}

/// The distinct values and each row's position among them, if they are few.
fn table(values: &[i64]) -> Option<(Vec<i64>, Vec<u8>)> {
    let (mut entries, mut known, mut positions) = (Vec::new(), HashMap::default(), Vec::new());
    for &value in values {
        let position = *known.entry(value).or_insert_with(|| {
            entries.push(value);
            entries.len() - 1
        });
        if position == MAX_TABLE_ENTRIES {
            return None;
        }
        positions.push(position as u8);
    }
    Some((entries, positions))
}

fn write_header(out: &mut Vec<u8>, rows: usize, per_block: usize) {
    out.push(2);
    out.extend(int(rows));
    out.extend(int(per_block));
}

fn write_plain<T: NativeType>(out: &mut Vec<u8>, values: &[T]) {
    let pack =
        |values: &[T], out: &mut Vec<u8>| values.iter().for_each(|v| out.extend_from_slice(v.to_le_bytes().as_ref()));
    let blocks = Blocks { values, per_block: MAX_BLOCK_BYTES / size_of::<T>(), pack };
    let codec = blocks.codec();
    write_header(out, values.len(), blocks.per_block);
    out.push(codec as u8);
    blocks.write(out, codec);
}

fn write_packed<T: Copy>(out: &mut Vec<u8>, values: &[T], header: &[u8], width: u32, code: impl Fn(T) -> u64) {
    let pack = |values: &[T], out: &mut Vec<u8>| pack_bits(out, values, width, &code);
    let blocks = Blocks { values, per_block: 1 << ((MAX_BLOCK_BYTES - PADDING) * 8 / width as usize).ilog2(), pack };
    let codec = blocks.codec();
    write_header(out, values.len(), blocks.per_block);
    // The shifted id tells Druid that an encoding header follows.
    out.push((codec as u8).wrapping_sub(126));
    out.extend(header);
    blocks.write(out, codec);
}

/// Most significant bit first, with no gaps.
fn pack_bits<T: Copy>(out: &mut Vec<u8>, values: &[T], width: u32, code: impl Fn(T) -> u64) {
    let start = out.len();
    let length = (values.len() * width as usize).div_ceil(8);
    out.resize(start + length + size_of::<u64>(), 0);
    // So many values fill whole bytes of one word. Each word's unused tail is overwritten by the next.
    let per_word = if width.is_multiple_of(8) { 64 / width } else { 64 / width / 2 * 2 };
    let step = (per_word * width / 8) as usize;
    for (position, values) in values.chunks(per_word as usize).enumerate() {
        let word = values.iter().fold(0, |word, &value| word << width | code(value));
        let word = word << (64 - values.len() as u32 * width);
        out[start + position * step..][..8].copy_from_slice(&word.to_be_bytes());
    }
    out.truncate(start + length + PADDING);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_packed_as_a_naive_writer_would() {
        let mut random = fastrand::Rng::with_seed(2);
        for (width, count) in WIDTHS.into_iter().flat_map(|width| (1..70).map(move |count| (width, count))) {
            let values: Vec<u64> = (0..count).map(|_| random.u64(..1 << width)).collect();
            let bits: String = values.iter().map(|value| format!("{value:0width$b}", width = width as usize)).collect();
            let byte = |bits: &[u8]| u8::from_str_radix(&format!("{:0<8}", str::from_utf8(bits).unwrap()), 2).unwrap();
            let expected: Vec<u8> = bits.as_bytes().chunks(8).map(byte).chain([0; PADDING]).collect();
            let mut packed = Vec::new();
            pack_bits(&mut packed, &values, width, |value| value);
            assert_eq!(packed, expected, "{count} values of {width} bits");
        }
    }

    #[test]
    fn nulls_follow_the_values_as_a_bitmap() {
        let mut out = Vec::new();
        write_longs(&mut out, &PrimitiveArray::from([Some(7), None, Some(-1)]));
        let expected = super::super::hex(
            "00000030 02 00000003 00010000 81 00 01 ffffffffffffffff 00000004
             01 00 00000012 00000001 0000000a 00000000 8100 00000000
             00000012 3a300000 01000000 0000 0000 10000000 0100",
        );
        assert_eq!(out[out.len() - expected.len()..], expected);
    }
}
