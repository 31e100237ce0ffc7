//! The range of some string columns in a part, by which the Broker skips its segment.

use crate::part::{NULL_ID, Part};

/// The least and the greatest row, with null first and strings in Java's order. The end is just past the greatest.
pub fn bounds(part: &Part, names: &[String]) -> [Vec<Option<String>>; 2] {
    let columns: Vec<_> =
        names.iter().filter_map(|name| part.columns.iter().find(|column| column.field.name == *name)).collect();
    let mut bounds = [false, true].map(|is_end| {
        let mut rows: Vec<u32> = (0..part.rows() as u32).collect();
        let extreme = |column: &&crate::part::Packed| {
            let text = |id: u32| (id != NULL_ID).then(|| column.dictionary.value(id as usize));
            let order = |a: &u32, b: &u32| match (text(*a), text(*b)) {
                (Some(a), Some(b)) => a.encode_utf16().cmp(b.encode_utf16()),
                (a, b) => a.cmp(&b),
            };
            let ids = column.ints.gather(&rows, |id| id as u32);
            let mut is_used = vec![false; column.dictionary.len()];
            ids.iter().for_each(|&id| is_used[id as usize] = true);
            let used = (0..is_used.len() as u32).filter(|&id| is_used[id as usize]);
            let id = if is_end { used.max_by(order) } else { used.min_by(order) }?;
            rows = rows.iter().zip(ids).filter_map(|(&row, own)| (own == id).then_some(row)).collect();
            text(id).map(str::to_owned)
        };
        columns.iter().map(extreme).collect::<Vec<_>>()
    });
    // Druid takes a null in a bound for no bound at all, and the empty string comes next after it.
    if let Some(last) = bounds[1].last_mut() {
        *last = Some(last.take().map_or_else(String::new, |text| text + "\u{1}"));
    }
    bounds
}
