//! Collects rows of one chunk compactly, then sorts them into a part.

use polars_arrow::array::{Array, PrimitiveArray, StaticArray};
use polars_arrow::bitmap::{Bitmap, BitmapBuilder};
use polars_arrow::types::NativeType;

use super::dictionary::Dictionary;
use super::stored::{Stored, StoredColumn};
use crate::error::{Error, Result};
use crate::part::{Coded, Part, Values};
use crate::schema::{Kind, Schema, Type};

/// A sort key packs the row's number under its time, which leaves 41 bits: 69 years of milliseconds.
const ROW_BITS: u32 = 23;

pub struct PartBuilder {
    columns: Vec<Collected>,
    rows: usize,
    text_bytes: usize,
}

enum Collected {
    Long(Numbers<i64>),
    Double(Numbers<f64>),
    String(Dictionary, Vec<u32>),
}

#[derive(Default)]
struct Numbers<T> {
    values: Vec<T>,
    validity: BitmapBuilder,
}

impl PartBuilder {
    pub const MAX_ROWS: usize = 1 << ROW_BITS;

    pub fn new(schema: &Schema) -> Self {
        let columns = (0..schema.columns.len()).map(|column| match schema.field(column).kind {
            Kind::Long => Collected::Long(Numbers::default()),
            Kind::Double => Collected::Double(Numbers::default()),
            Kind::String => Collected::String(Dictionary::default(), Vec::new()),
        });
        Self { columns: columns.collect(), rows: 0, text_bytes: 0 }
    }

    pub fn rows(&self) -> usize {
        self.rows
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
        let column = |column: &Collected| match column {
            Collected::Long(_) | Collected::Double(_) => self.rows * 8,
            Collected::String(dictionary, _) => {
                let per_row = if dictionary.entries() <= FEW_ENTRIES { 4 } else { 12 };
                self.rows * per_row + dictionary.entries() * BYTES_PER_ENTRY + dictionary.heap_bytes()
            }
        };
        self.columns.iter().map(column).sum()
    }

    /// Appends the listed rows, or all of them.
    pub fn append(&mut self, stored: &Stored, rows: Option<&[usize]>) {
        let height = stored.times.len();
        for columns in self.columns.iter_mut().zip(&stored.columns) {
            match columns {
                (Collected::Long(numbers), StoredColumn::Long(array)) => numbers.append(array, rows),
                (Collected::Double(numbers), StoredColumn::Double(array)) => numbers.append(array, rows),
                (Collected::String(dictionary, ids), StoredColumn::String(array)) => match rows {
                    None => {
                        dictionary.code(array, 0..height, ids);
                        self.text_bytes += array.total_bytes_len();
                    }
                    Some(rows) => {
                        dictionary.code(array, rows.iter().copied(), ids);
                        self.text_bytes += rows.iter().map(|&row| array.views()[row].length as usize).sum::<usize>();
                    }
                },
                _ => unreachable!("both follow the schema"),
            }
        }
        self.rows += rows.map_or(height, <[usize]>::len);
    }

    /// Takes over the rows of another builder of the same chunk.
    pub fn absorb(&mut self, other: Self) {
        for columns in self.columns.iter_mut().zip(other.columns) {
            match columns {
                (Collected::Long(numbers), Collected::Long(more)) => numbers.append(&more.finish(None), None),
                (Collected::Double(numbers), Collected::Double(more)) => numbers.append(&more.finish(None), None),
                (Collected::String(dictionary, ids), Collected::String(their_dictionary, their_ids)) => {
                    let (entries, mut new_ids) = (their_dictionary.finish(), vec![Coded::NULL]);
                    dictionary.code(&entries, 1..entries.len(), &mut new_ids);
                    ids.extend(their_ids.iter().map(|&id| new_ids[id as usize]));
                }
                _ => unreachable!("both follow the schema"),
            }
        }
        self.rows += other.rows;
        self.text_bytes += other.text_bytes;
    }

    pub fn finish(self, schema: &Schema) -> Part {
        let order = self.time_order(schema);
        let order = order.as_deref();
        let mut columns = Vec::new();
        for (position, column) in self.columns.into_iter().enumerate() {
            let field = schema.field(position);
            match (column, schema.micros_field(position)) {
                (Collected::Long(numbers), Some(micros_field)) => {
                    let (millis, micros) = split_micros(numbers.finish(order));
                    columns.push((field, Values::Long(millis)));
                    columns.extend(micros.map(|micros| (micros_field, Values::Long(micros))));
                }
                (Collected::Long(numbers), None) => columns.push((field, Values::Long(numbers.finish(order)))),
                (Collected::Double(numbers), _) => columns.push((field, Values::Double(numbers.finish(order)))),
                (Collected::String(dictionary, ids), _) => {
                    let coded = Coded { dictionary: dictionary.finish(), ids: gather(ids, order).into() };
                    columns.push((field, Values::String(coded)));
                }
            }
        }
        Part { columns }
    }

    /// The rows in order of time, unless they are in it already.
    fn time_order(&self, schema: &Schema) -> Option<Vec<u32>> {
        let Collected::Long(Numbers { values: times, .. }) = &self.columns[0] else {
            unreachable!("the time column is a timestamp or a date")
        };
        assert!(times.len() <= Self::MAX_ROWS);
        if times.is_sorted() {
            return None;
        }
        let is_micros = schema.time().pinned == Type::Timestamp;
        let millis = |time: i64| if is_micros { time.div_euclid(1000) } else { time };
        let earliest = millis(*times.iter().min()?);
        let mut keys: Vec<u64> =
            times.iter().zip(0..).map(|(&time, row)| ((millis(time) - earliest) as u64) << ROW_BITS | row).collect();
        keys.sort_unstable();
        Some(keys.iter().map(|key| (key % (1 << ROW_BITS)) as u32).collect())
    }
}

/// A column of a staged file that was read back.
pub fn values_of(array: &dyn Array) -> Result<Values> {
    fn numbers<T: NativeType>(array: &PrimitiveArray<T>) -> PrimitiveArray<T> {
        let mut numbers = Numbers::default();
        numbers.append(array, None);
        numbers.finish(None)
    }
    let any = array.as_any();
    if let Some(strings) = any.downcast_ref() {
        let (mut dictionary, mut ids) = (Dictionary::default(), Vec::new());
        dictionary.code(strings, 0..array.len(), &mut ids);
        return Ok(Values::String(Coded { dictionary: dictionary.finish(), ids: ids.into() }));
    }
    (any.downcast_ref().map(numbers).map(Values::Long))
        .or_else(|| any.downcast_ref().map(numbers).map(Values::Double))
        .ok_or_else(|| Error::bug(format!("a staged column is of type {:?}", array.dtype())))
}

impl<T: NativeType> Numbers<T> {
    fn append(&mut self, array: &PrimitiveArray<T>, rows: Option<&[usize]>) {
        match (rows, array.validity()) {
            (None, None) => {
                self.values.extend_from_slice(array.values());
                self.validity.extend_constant(array.len(), true);
            }
            (None, Some(validity)) => {
                let values = array.values_iter().zip(validity.iter());
                self.values.extend(values.map(|(&value, valid)| if valid { value } else { T::default() }));
                self.validity.extend_from_bitmap(validity);
            }
            (Some(rows), _) => {
                for value in rows.iter().map(|&row| array.get(row)) {
                    self.values.push(value.unwrap_or_default());
                    self.validity.push(value.is_some());
                }
            }
        }
    }

    fn finish(self, order: Option<&[u32]>) -> PrimitiveArray<T> {
        let validity = self.validity.into_opt_validity().map(|validity| match order {
            Some(order) => Bitmap::from_trusted_len_iter(order.iter().map(|&row| validity.get_bit(row as usize))),
            None => validity,
        });
        PrimitiveArray::from_vec(gather(self.values, order)).with_validity(validity)
    }
}

fn gather<T: Copy>(values: Vec<T>, order: Option<&[u32]>) -> Vec<T> {
    match order {
        Some(order) => order.iter().map(|&row| values[row as usize]).collect(),
        None => values,
    }
}

/// Floors to milliseconds, and gives what is left over, if anything is.
fn split_micros(mut times: PrimitiveArray<i64>) -> (PrimitiveArray<i64>, Option<PrimitiveArray<i64>>) {
    let left_over = times.values_iter().any(|time| time % 1000 != 0).then(|| {
        let micros: Vec<i64> = times.values_iter().map(|time| time.rem_euclid(1000)).collect();
        let validity = Bitmap::from_trusted_len_iter(micros.iter().map(|&micros| micros != 0));
        PrimitiveArray::from_vec(micros).with_validity(Some(validity))
    });
    times.get_mut_values().expect("nothing shares them yet").iter_mut().for_each(|time| *time = time.div_euclid(1000));
    (times, left_over)
}
