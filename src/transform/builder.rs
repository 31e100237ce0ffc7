//! Collects rows of one chunk compactly, then sorts them into a part.

use polars_arrow::array::{Array, PrimitiveArray, StaticArray};
use polars_arrow::bitmap::{Bitmap, BitmapBuilder};
use polars_arrow::types::NativeType;

use super::dictionary::Dictionary;
use super::stored::{Stored, StoredColumn};
use crate::part::{Ints, NULL_ID, Packed, Part};
use crate::schema::{Field, Kind};

/// A sort key packs the row's number under its time, which leaves 40 bits: 34 years of milliseconds.
const ROW_BITS: u32 = 23;

pub struct PartBuilder<'a> {
    fields: &'a [Field],
    columns: Vec<Collected>,
    text_bytes: usize,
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
        Self { fields, columns: fields.iter().map(column).collect(), text_bytes: 0 }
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
        const BYTES_PER_ENTRY: usize = 56;
        const SORTING_BYTES_PER_ROW: usize = 12;
        let strings = |dictionary: &Dictionary| {
            let index = self.rows() * if dictionary.entries() <= FEW_ENTRIES { 2 } else { 10 };
            index + dictionary.entries() * BYTES_PER_ENTRY + dictionary.heap_bytes()
        };
        let column = |column: &Collected| column.ints.bytes() + column.dictionary.as_ref().map_or(0, strings);
        self.rows() * SORTING_BYTES_PER_ROW + self.columns.iter().map(column).sum::<usize>()
    }

    /// Makes room for this many rows in all. Room that is never written costs no memory, and growing would copy.
    pub fn reserve(&mut self, rows: usize) {
        let more = rows.saturating_sub(self.rows());
        self.columns.iter_mut().for_each(|column| column.ints.reserve(more));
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
        let order = self.time_order();
        self.pack(order)
    }

    /// A part that is only for putting rows aside, since it is not in order of time.
    pub fn finish_unsorted(self) -> Part {
        self.pack(None)
    }

    fn pack(self, order: Option<Vec<u32>>) -> Part {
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
        Part { columns: self.fields.iter().zip(self.columns).filter(is_needed).map(pack).collect() }
    }

    /// The rows in order of time, unless they are in it already.
    fn time_order(&self) -> Option<Vec<u32>> {
        assert!(self.rows() <= Self::MAX_ROWS);
        let mut keys = self.columns[0].ints.read(0..self.rows(), |time| time);
        if keys.is_sorted() {
            return None;
        }
        let earliest = *keys.iter().min()?;
        keys.iter_mut().zip(0..).for_each(|(key, row)| *key = (*key - earliest) << ROW_BITS | row);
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
