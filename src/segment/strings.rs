//! String columns: a sorted dictionary, each row's position in it, and a bitmap of rows for each entry.

use polars_arrow::array::Utf8ViewArray;

use super::blocks::{Blocks, MAX_BLOCK_BYTES};
use super::indexed::List;
use super::{bitmap, int, little_endian, put_descriptor};
use crate::part::NULL_ID;
use crate::schema::Kind;

const NO_BITMAP_INDEX: usize = 4;

pub fn write(out: &mut Vec<u8>, dictionary: &Utf8ViewArray, mut ids: Vec<u32>, indexed: bool) {
    let mut order = druid_order(dictionary);
    if ids.contains(&NULL_ID) {
        order.insert(0, NULL_ID);
    }
    let mut ranks = vec![0; dictionary.len()];
    order.iter().zip(0..).for_each(|(&id, rank)| ranks[id as usize] = rank);
    ids.iter_mut().for_each(|id| *id = ranks[*id as usize]);

    put_descriptor(out, Kind::String, little_endian("stringDictionary"));
    out.push(2);
    out.extend(int(if indexed { 0 } else { NO_BITMAP_INDEX }));
    let mut list = List::new(out, order.len(), true);
    for &id in &order {
        match id {
            NULL_ID => list.push_null(),
            _ => list.push(|out| out.extend_from_slice(dictionary.value(id as usize).as_bytes())),
        }
    }
    match (order.len() - 1).max(1).ilog(256) {
        0 => write_ids::<1>(out, &ids),
        1 => write_ids::<2>(out, &ids),
        2 => write_ids::<3>(out, &ids),
        _ => write_ids::<4>(out, &ids),
    }
    if indexed {
        write_bitmaps(out, &ids, order.len());
    }
}

/// The non-null entries in Java's order, which is that of UTF-16 code units.
fn druid_order(dictionary: &Utf8ViewArray) -> Vec<u32> {
    // Most comparisons end within a string's first bytes, and then need not fetch it.
    let prefix =
        |text: &str| u128::from_be_bytes(std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0)));
    let mut entries: Vec<(u128, u32)> = dictionary.values_iter().map(prefix).zip(0..).skip(1).collect();
    let text = |id: u32| dictionary.value(id as usize);
    // UTF-8's byte order differs from it only for characters that take four bytes.
    if dictionary.values_iter().all(|text| text.is_ascii() || text.bytes().all(|byte| byte < 0xf0)) {
        entries.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| text(a.1).cmp(text(b.1))));
    } else {
        entries.sort_unstable_by(|a, b| text(a.1).encode_utf16().cmp(text(b.1).encode_utf16()));
    }
    entries.into_iter().map(|(_, id)| id).collect()
}

fn write_ids<const WIDTH: usize>(out: &mut Vec<u8>, ids: &[u32]) {
    let pack = |ids: &[u32], out: &mut Vec<u8>| {
        out.extend(ids.iter().flat_map(|id| std::array::from_fn::<u8, WIDTH, _>(|byte| id.to_le_bytes()[byte])));
    };
    let blocks = Blocks { values: ids, per_block: MAX_BLOCK_BYTES / WIDTH.next_power_of_two(), pack };
    let codec = blocks.codec();
    out.extend([2, WIDTH as u8]);
    out.extend(int(ids.len()));
    out.extend(int(blocks.per_block));
    out.push(codec as u8);
    blocks.write(out, codec);
}

fn write_bitmaps(out: &mut Vec<u8>, ids: &[u32], entries: usize) {
    // A counting sort puts each entry's rows side by side, in ascending order.
    let mut next = vec![0u32; entries];
    ids.iter().for_each(|&id| next[id as usize] += 1);
    next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    let mut rows = vec![0; ids.len()];
    for (&id, row) in ids.iter().zip(0..) {
        rows[next[id as usize] as usize] = row;
        next[id as usize] += 1;
    }
    let mut list = List::new(out, entries, false);
    let (mut writer, mut start) = (bitmap::Writer::default(), 0);
    for end in next {
        list.push(|out| writer.write(out, &rows[start..end as usize]));
        start = end as usize;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_column_has_the_bytes_that_druid_writes() {
        let mut out = Vec::new();
        write(&mut out, &Utf8ViewArray::from_slice_values(["", "bc", "a"]), vec![1, 0, 2, 1], true);
        let expected = super::super::hex(
            "02 00000000
             01 01 0000001f 00000003 00000004 00000009 0000000f ffffffff 00000000 61 00000000 6263
             02 01 00000004 00010000 ff 01 00 00000010 00000001 00000008 00000000 02000102
             01 00 00000054 00000003 00000016 0000002c 00000044
             00000000 3a300000 01000000 0000 0000 10000000 0100
             00000000 3a300000 01000000 0000 0000 10000000 0200
             00000000 3a300000 01000000 0000 0100 10000000 0000 0300",
        );
        assert_eq!(out[out.len() - expected.len()..], expected);
    }

    #[test]
    fn an_emoji_sorts_before_a_full_width_letter() {
        assert_eq!(
            druid_order(&Utf8ViewArray::from_slice_values(["", "\u{ff21}", "\u{1f600}", "z", ""])),
            [4, 3, 2, 1]
        );
    }
}
