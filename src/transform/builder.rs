//! Collects rows of one chunk compactly, then sorts them into a part.

use std::ops::Range;

use polars_arrow::array::{Array, PrimitiveArray, StaticArray};
use polars_arrow::bitmap::{Bitmap, BitmapBuilder};
use polars_arrow::types::NativeType;

use super::dictionary::Dictionary;
use super::stored::{Stored, StoredColumn};
use crate::part::{Ints, NULL_ID, Packed, Part, even_ranges};
use crate::schema::{Field, Kind};
use crate::threads;

/// A sort key packs a row's group, time and number, which leaves the time 36 bits: two years of milliseconds.
const ROW_BITS: u32 = 23;
const GROUP_BITS: u32 = 4;

pub struct PartBuilder<'a> {
    fields: &'a [Field],
    columns: Vec<Collected>,
    text_bytes: usize,
    has_room: bool,
}

#[derive(Default)]
struct Collected {
    ints: Ints,
    validity: BitmapBuilder,
    dictionary: Option<Dictionary>,
}

impl<'a> PartBuilder<'a> {
    pub const MAX_ROWS: usize = 1 << ROW_BITS;

    pub fn new(fields: &'a [Field]) -> Self {
        let column = |field: &Field| Collected {
            dictionary: (field.kind == Kind::String).then(Dictionary::default),
            ..Collected::default()
        };
        Self { fields, columns: fields.iter().map(column).collect(), text_bytes: 0, has_room: false }
    }

    pub fn rows(&self) -> usize {
        self.columns[0].ints.count()
    }

    /// The length of all its strings, repeats included.
    pub fn text_bytes(&self) -> usize {
        self.text_bytes
    }

    /// The memory that these rows need, here or as a segment, whichever is more.
    pub fn bytes(&self) -> usize {
        // A bitmap index spends up to 10 bytes on each row once values are too many to share its containers.
        const FEW_ENTRIES: usize = 4096;
        const BYTES_PER_ENTRY: usize = 64;
        // A dictionary is copied into its column and then into the segment, where everything else is packed.
        const COPIES_OF_TEXT: usize = 3;
        const SORTING_BYTES_PER_ROW: usize = 12;
        // With many chunks open, what each needs for its first row adds up.
        const BYTES_PER_DICTIONARY: usize = 4 << 10;
        let strings = |dictionary: &Dictionary| {
            let index = self.rows() * if dictionary.entries() <= FEW_ENTRIES { 2 } else { 10 };
            BYTES_PER_DICTIONARY
                + index
                + dictionary.entries() * BYTES_PER_ENTRY
                + COPIES_OF_TEXT * dictionary.heap_bytes()
        };
        let column = |column: &Collected| {
            size_of::<Collected>() + column.ints.bytes() + column.dictionary.as_ref().map_or(0, strings)
        };
        self.rows() * SORTING_BYTES_PER_ROW + self.columns.iter().map(column).sum::<usize>()
    }

    /// Once there are many rows, makes room for all that so many bytes could hold. Room that is never written costs no
    /// memory, and growing would copy.
    pub fn expect_to_fill(&mut self, bytes: usize) {
        const LIKELY_TO_FILL: usize = 50_000;
        if self.rows() >= LIKELY_TO_FILL && !std::mem::replace(&mut self.has_room, true) {
            let more = (bytes / self.columns.len()).min(Self::MAX_ROWS).saturating_sub(self.rows());
            self.columns.iter_mut().for_each(|column| column.ints.reserve(more));
        }
    }

    /// Appends the listed rows, or all of them.
    pub fn append(&mut self, stored: &Stored, rows: Option<&[usize]>) {
        for (column, values) in self.columns.iter_mut().zip(&stored.columns) {
            match (values, rows) {
                (StoredColumn::Long(array), _) => column.append_numbers(array, rows, |long| long),
                (StoredColumn::Double(array), _) => {
                    column.append_numbers(array, rows, |double| double.to_bits() as i64)
                }
                (StoredColumn::String(array), None) => {
                    let ids = column.dictionary().code(array, 0..array.len());
                    column.append_ids(&ids);
                    self.text_bytes += array.views().iter().map(|view| view.length as usize).sum::<usize>();
                }
                (StoredColumn::String(array), Some(rows)) => {
                    let ids = column.dictionary().code(array, rows.iter().copied());
                    column.append_ids(&ids);
                    self.text_bytes += rows.iter().map(|&row| array.views()[row].length as usize).sum::<usize>();
                }
            }
        }
    }

    /// Takes over the rows of another builder of the same chunk.
    pub fn absorb(&mut self, other: Self) {
        let rows = 0..other.rows();
        for (column, theirs) in self.columns.iter_mut().zip(other.columns) {
            match theirs.dictionary.map(Dictionary::finish) {
                Some(entries) => {
                    let new_ids = [vec![NULL_ID], column.dictionary().code(&entries, 1..entries.len())].concat();
                    column.append_ids(&theirs.ints.read(rows.clone(), |id| new_ids[id as usize]));
                }
                None => {
                    let ints = PrimitiveArray::from_vec(theirs.ints.read(rows.clone(), |int| int));
                    column.append_numbers(&ints.with_validity(theirs.validity.into_opt_validity()), None, |int| int);
                }
            }
        }
        self.text_bytes += other.text_bytes;
    }

    pub fn finish(self) -> Part {
        self.finish_in_files(usize::MAX, 1).0
    }

    /// Also gives the rows of each file, of about `file_rows` at most. Each file is in order of time, but not the whole.
    pub fn finish_in_files(self, file_rows: usize, threads: usize) -> (Part, Vec<Range<usize>>) {
        let (groups, sizes) = self.groups(self.rows().div_ceil(file_rows));
        let order = self.time_order(&groups);
        let ranges = sizes.into_iter().scan(0, |start, size| Some(std::mem::replace(start, *start + size)..*start));
        (
            self.pack(order, threads),
            ranges.flat_map(|rows| even_ranges(rows, file_rows.saturating_add(file_rows / 8))).collect(),
        )
    }

    /// Each row's group, and each group's size. Druid's indexer pays for every distinct string in each batch of rows, so
    /// the column with the most repeated values has them shared out among the groups.
    fn groups(&self, wanted: usize) -> (Vec<u8>, Vec<usize>) {
        const LEAST_ENTRIES: usize = 10_000;
        let count = wanted.min(1 << GROUP_BITS);
        let entries = |column: &&Collected| column.dictionary.as_ref().map_or(0, Dictionary::entries);
        let repeating =
            self.columns.iter().filter(|column| (LEAST_ENTRIES..self.rows() / 4).contains(&entries(column)));
        let Some(column) = repeating.max_by_key(entries).filter(|_| count > 1) else {
            return (Vec::new(), vec![self.rows()]);
        };
        let groups = column.ints.read(0..self.rows(), |id| (id as u32 % count as u32) as u8);
        let mut sizes = vec![0; count];
        groups.iter().for_each(|&group| sizes[usize::from(group)] += 1);
        (groups, sizes)
    }

    /// A part that is only for putting rows aside, since it is not in order of time.
    pub fn finish_unsorted(mut self) -> Part {
        // A copy has no spare room, which the allocator may have made of pages that are in use already.
        self.columns.iter_mut().for_each(|column| column.ints = column.ints.clone());
        self.pack(None, 1)
    }

    fn pack(self, order: Option<Vec<u32>>, threads: usize) -> Part {
        let rows = self.rows();
        let is_needed = |(field, column): &(&Field, Collected)| field.loaded || column.validity.unset_bits() < rows;
        let pack = |(field, Collected { mut ints, validity, dictionary }): (&Field, Collected)| {
            let mut validity = validity.into_opt_validity();
            if let Some(order) = &order {
                ints.reorder(order);
                validity = validity
                    .map(|valid| Bitmap::from_trusted_len_iter(order.iter().map(|&row| valid.get_bit(row as usize))));
            }
            Packed { field: field.clone(), ints, validity, dictionary: dictionary.unwrap_or_default().finish() }
        };
        Part { columns: threads::map(threads, self.fields.iter().zip(self.columns).filter(is_needed).collect(), pack) }
    }

    /// The rows in order of group, if they have any, and then of time; unless they are in it already.
    fn time_order(&self, groups: &[u8]) -> Option<Vec<u32>> {
        assert!(self.rows() <= Self::MAX_ROWS);
        let mut keys = self.columns[0].ints.read(0..self.rows(), |time| time);
        if groups.is_empty() && keys.is_sorted() {
            return None;
        }
        let (earliest, latest) = (*keys.iter().min()?, *keys.iter().max()?);
        if (latest - earliest) >> (63 - GROUP_BITS - ROW_BITS) > 0 {
            let mut order: Vec<u32> = (0..keys.len() as u32).collect();
            order.sort_by_key(|&row| (groups.get(row as usize), keys[row as usize]));
            return Some(order);
        }
        keys.iter_mut().zip(0..).for_each(|(key, row)| *key = (*key - earliest) << ROW_BITS | row);
        keys.iter_mut().zip(groups).for_each(|(key, &group)| *key |= i64::from(group) << (63 - GROUP_BITS));
        keys.sort_unstable();
        Some(keys.iter().map(|key| (key % (1 << ROW_BITS)) as u32).collect())
    }
}

impl Collected {
    fn dictionary(&mut self) -> &mut Dictionary {
        self.dictionary.as_mut().expect("stored columns follow their fields")
    }

    fn append_ids(&mut self, ids: &[u32]) {
        self.ints.extend(ids.iter().map(|&id| Some(id.into())));
    }

    fn append_numbers<T: NativeType>(
        &mut self,
        array: &PrimitiveArray<T>,
        rows: Option<&[usize]>,
        int: impl Fn(T) -> i64 + Copy,
    ) {
        let values = array.values().iter().map(move |&value| int(value));
        match (rows, array.validity()) {
            (None, None) => {
                self.ints.extend(values.map(Some));
                self.validity.extend_constant(array.len(), true);
            }
            (None, Some(validity)) => {
                self.ints.extend(values.zip(validity.iter()).map(|(value, valid)| valid.then_some(value)));
                self.validity.extend_from_bitmap(validity);
            }
            (Some(rows), _) => {
                self.ints.extend(rows.iter().map(|&row| array.get(row).map(int)));
                rows.iter().for_each(|&row| self.validity.push(array.is_valid(row)));
            }
        }
    }
}
