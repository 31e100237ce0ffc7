//! A pinned frame in the three kinds that files and segments hold.

use std::borrow::Cow;
use std::ops::Range;

use chrono_tz::Tz;
use polars_arrow::array::{MutableBinaryViewArray, PrimitiveArray, StaticArray, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::datatypes::ArrowDataType;
use polars_arrow::types::NativeType;
use polars_core::prelude::{
    BooleanChunked, ChunkFilter, ChunkTake, ChunkedArray, Column, DataFrame, Float64Chunked, IdxCa, Int64Chunked,
    Int128Chunked, IntoColumn, PolarsDataType, StringChunked,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Pinner, Scalar, Window, number, time};
use crate::error::{Result, excerpt};
use crate::part::{NULL_ID, Packed, Part};
use crate::schema::{DecimalForm, Field, Kind, Schema, Type};

/// One column for each of the schema's fields.
#[derive(Clone)]
pub struct Stored {
    pub columns: Vec<StoredColumn>,
}

#[derive(Clone)]
pub enum StoredColumn {
    Long(PrimitiveArray<i64>),
    Double(PrimitiveArray<f64>),
    String(Utf8ViewArray),
}

impl Stored {
    /// A schema with no time puts every row at the start of 1970.
    pub fn new(schema: &Schema, frame: &DataFrame, file: Option<&str>) -> Result<Self> {
        let no_time = || StoredColumn::Long(PrimitiveArray::from_vec(vec![0; frame.height()]));
        let mut columns = Vec::from_iter((!schema.has_time).then(no_time));
        for (position, (column, values)) in schema.columns.iter().zip(frame.columns()).enumerate() {
            match stored(column.pinned, values, schema.zone_of(position))? {
                StoredColumn::Long(micros) if column.pinned == Type::Timestamp => {
                    columns.extend(split(&micros).map(StoredColumn::Long))
                }
                other => columns.push(other),
            }
        }
        if schema.tracks_files() {
            let name = file.map_or(Cell::Null, |name| Cell::String(name.into()));
            columns.push(StoredColumn::from_cells(Kind::String, std::iter::repeat_n(name, frame.height())));
        }
        Ok(Self { columns })
    }

    /// Rows of a part, with null for any of the fields that it lacks.
    pub fn gather(part: &Part, fields: &[Field], rows: &[u32]) -> Self {
        let mut packed = part.columns.iter().peekable();
        let column = |field: &Field| {
            let Some(Packed { ints, validity, dictionary, .. }) = packed.next_if(|packed| packed.field == *field)
            else {
                return StoredColumn::nulls(field.kind, rows.len());
            };
            let validity = validity
                .as_ref()
                .map(|valid| Bitmap::from_trusted_len_iter(rows.iter().map(|&row| valid.get_bit(row as usize))));
            match field.kind {
                Kind::Long => {
                    StoredColumn::Long(PrimitiveArray::from_vec(ints.gather(rows, |int| int)).with_validity(validity))
                }
                Kind::Double => StoredColumn::Double(
                    PrimitiveArray::from_vec(ints.gather(rows, |bits| f64::from_bits(bits as u64)))
                        .with_validity(validity),
                ),
                Kind::String => StoredColumn::String(look_up(dictionary, ints.gather(rows, |id| id as u32))),
            }
        };
        Self { columns: fields.iter().map(column).collect() }
    }

    /// Some of the schema's columns of all these rows, as the frame that they were made from.
    pub fn frame(batches: &[Self], schema: &Schema, columns: &[usize]) -> Result<DataFrame> {
        let column = |&position: &usize| {
            let (column, field) = (&schema.columns[position], schema.fields_of(position).start);
            let longs = || {
                let arrays = batches.iter().filter_map(|stored| {
                    if let StoredColumn::Long(array) = &stored.columns[field] { Some(array) } else { None }
                });
                Int64Chunked::from_chunk_iter(column.name.as_str().into(), arrays.cloned()).rechunk().into_owned()
            };
            Ok(match column.pinned {
                // These two are most of what metrics use, and need no pinning.
                Type::Long => longs().into_column(),
                Type::Decimal { precision, scale, form: DecimalForm::Long } => {
                    let units =
                        Int128Chunked::with_chunk(column.name.as_str().into(), map(&array(&longs()), i128::from));
                    units.into_decimal_unchecked(precision as usize, scale as usize).into_column()
                }
                _ => {
                    let plain = Schema::timeless(vec![column.plain()], schema.zone);
                    let mut pinner = Pinner::new(&plain, Window::All);
                    for stored in batches {
                        pinner.admit_unseen(stored.rows());
                        pinner.extend(0, (0..stored.rows()).map(stored.scalars(schema, position)));
                    }
                    pinner.take_frame()?.columns()[0].clone()
                }
            })
        };
        Ok(DataFrame::new(batches.iter().map(Self::rows).sum(), columns.iter().map(column).collect::<Result<_>>()?)?)
    }

    pub fn bytes(&self) -> usize {
        let text = |column: &StoredColumn| match column {
            StoredColumn::String(array) if array.total_buffer_len() > 0 => array.total_bytes_len(),
            _ => 0,
        };
        self.columns.iter().map(|column| 16 * self.rows() + text(column)).sum()
    }

    /// Gives a column's value in any row, as its pinned type has it.
    pub fn scalars<'a>(&'a self, schema: &Schema, column: usize) -> impl Fn(usize) -> Scalar<'a> + use<'a> {
        let (fields, zone) = (&self.columns[schema.fields_of(column)], schema.zone_of(column));
        let pinned = schema.columns[column].pinned;
        #[inline(always)]
        move |row| match (fields[0].cell(row), pinned) {
            (Cell::Null, _) => Scalar::Null,
            (Cell::Long(value), Type::Boolean) => Scalar::Bool(value != 0),
            (Cell::Long(units), Type::Decimal { scale, .. }) => Scalar::Decimal { units: units.into(), scale },
            (Cell::Long(millis), Type::Timestamp) => {
                Scalar::Instant(millis * 1000 + if let Cell::Long(micros) = fields[1].cell(row) { micros } else { 0 })
            }
            (Cell::Long(millis), Type::Date) => Scalar::Date(time::day_of(millis, zone)),
            (Cell::Long(value), _) => Scalar::Int(value),
            (Cell::Double(value), _) => Scalar::Float(value),
            (Cell::String(Cow::Borrowed(text)), _) => Scalar::Text(text),
            (Cell::String(Cow::Owned(_)), _) => unreachable!("a column lends its strings"),
        }
    }

    /// Some columns of a row, for a message.
    pub fn describe(&self, schema: &Schema, columns: impl IntoIterator<Item = usize>, row: usize) -> String {
        let describe = |column: usize| match self.scalars(schema, column)(row) {
            Scalar::Text(text) => format!("{} = {:?}", schema.columns[column].name, excerpt(text, 80)),
            value => format!("{} = {value}", schema.columns[column].name),
        };
        columns.into_iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// The rows whose time passes a test.
    pub fn during(self, wanted: impl Fn(i64) -> bool) -> Result<Self> {
        let wanted = Bitmap::from_trusted_len_iter(self.times().iter().map(|&time| wanted(time)));
        if wanted.unset_bits() == 0 { Ok(self) } else { self.filter(&wanted) }
    }

    pub fn rows(&self) -> usize {
        self.times().len()
    }

    /// A hash of each row's content that is the same on every run.
    pub fn row_hashes(&self) -> Vec<u64> {
        let mut hashes = vec![0; self.rows()];
        for column in &self.columns {
            for (row, hash) in hashes.iter_mut().enumerate() {
                *hash = match column.cell(row) {
                    Cell::Null => xxh3_64_with_seed(&[0xff], *hash),
                    Cell::Long(value) => xxh3_64_with_seed(&value.to_le_bytes(), *hash),
                    Cell::Double(value) => xxh3_64_with_seed(&value.to_le_bytes(), *hash),
                    Cell::String(text) => xxh3_64_with_seed(text.as_bytes(), *hash),
                };
            }
        }
        hashes
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let column = |column: &StoredColumn| match column {
            StoredColumn::Long(array) => StoredColumn::Long(array.clone().sliced(rows.start, rows.len())),
            StoredColumn::Double(array) => StoredColumn::Double(array.clone().sliced(rows.start, rows.len())),
            StoredColumn::String(array) => StoredColumn::String(array.clone().sliced(rows.start, rows.len())),
        };
        Self { columns: self.columns.iter().map(column).collect() }
    }

    pub fn filter(&self, wanted: &Bitmap) -> Result<Self> {
        let mask = BooleanChunked::from_bitmap("".into(), wanted.clone());
        let column = |column: &StoredColumn| {
            Ok(match column {
                StoredColumn::Long(own) => StoredColumn::Long(array(&Int64Chunked::from(own.clone()).filter(&mask)?)),
                StoredColumn::Double(own) => {
                    StoredColumn::Double(array(&Float64Chunked::from(own.clone()).filter(&mask)?))
                }
                StoredColumn::String(own) => {
                    StoredColumn::String(array(&StringChunked::from(own.clone()).filter(&mask)?))
                }
            })
        };
        Ok(Self { columns: self.columns.iter().map(column).collect::<Result<_>>()? })
    }

    /// Each row's `__time`.
    pub fn times(&self) -> &[i64] {
        match &self.columns[0] {
            StoredColumn::Long(times) => times.values(),
            _ => unreachable!("`__time` is a long"),
        }
    }
}

/// One value of a stored column.
#[derive(Debug, Clone, PartialEq)]
pub enum Cell<'a> {
    Null,
    Long(i64),
    Double(f64),
    String(Cow<'a, str>),
}

impl Cell<'_> {
    pub fn into_owned(self) -> Cell<'static> {
        match self {
            Self::Null => Cell::Null,
            Self::Long(value) => Cell::Long(value),
            Self::Double(value) => Cell::Double(value),
            Self::String(text) => Cell::String(text.into_owned().into()),
        }
    }
}

impl StoredColumn {
    pub fn nulls(kind: Kind, rows: usize) -> Self {
        match kind {
            Kind::Long => Self::Long(PrimitiveArray::new_null(ArrowDataType::Int64, rows)),
            Kind::Double => Self::Double(PrimitiveArray::new_null(ArrowDataType::Float64, rows)),
            Kind::String => Self::String(Utf8ViewArray::new_null(ArrowDataType::Utf8View, rows)),
        }
    }

    /// A cell of another kind is taken for null.
    pub fn from_cells<'a>(kind: Kind, cells: impl Iterator<Item = Cell<'a>>) -> Self {
        match kind {
            Kind::Long => {
                Self::Long(cells.map(|cell| if let Cell::Long(value) = cell { Some(value) } else { None }).collect())
            }
            Kind::Double => Self::Double(
                cells.map(|cell| if let Cell::Double(value) = cell { Some(value) } else { None }).collect(),
            ),
            Kind::String => {
                let mut strings = MutableBinaryViewArray::new();
                cells.for_each(|cell| strings.push(if let Cell::String(text) = &cell { Some(&**text) } else { None }));
                Self::String(strings.freeze())
            }
        }
    }

    #[inline(always)]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match self {
            Self::Long(array) => array.get(row).map_or(Cell::Null, Cell::Long),
            Self::Double(array) => array.get(row).map_or(Cell::Null, Cell::Double),
            Self::String(array) => array.get(row).map_or(Cell::Null, |text| Cell::String(text.into())),
        }
    }
}

fn look_up(dictionary: &Utf8ViewArray, ids: Vec<u32>) -> Utf8ViewArray {
    let validity = ids.contains(&NULL_ID).then(|| Bitmap::from_trusted_len_iter(ids.iter().map(|&id| id != NULL_ID)));
    let strings = StringChunked::from(dictionary.clone()).take(&IdxCa::from_vec("".into(), ids));
    array(&strings.expect("ids lie in their dictionary")).with_validity(validity)
}

/// Milliseconds, floored, and the microseconds that are left over, if any.
fn split(micros: &PrimitiveArray<i64>) -> [PrimitiveArray<i64>; 2] {
    let millis = map(micros, |time| time.div_euclid(1000));
    let rest: Vec<i64> =
        micros.values_iter().zip(millis.values_iter()).map(|(micros, millis)| micros - millis * 1000).collect();
    let is_some = Bitmap::from_trusted_len_iter(rest.iter().map(|&rest| rest != 0));
    let validity = micros.validity().map_or(is_some.clone(), |validity| validity & &is_some);
    [millis, PrimitiveArray::from_vec(rest).with_validity(Some(validity))]
}

fn stored(pinned: Type, values: &Column, zone: Tz) -> Result<StoredColumn> {
    Ok(match pinned {
        Type::String => StoredColumn::String(array(values.str()?)),
        Type::Long | Type::Op => StoredColumn::Long(array(values.i64()?)),
        Type::Double => StoredColumn::Double(array(values.f64()?)),
        Type::Timestamp => StoredColumn::Long(array(values.datetime()?.physical())),
        Type::Boolean => StoredColumn::Long(array(values.bool()?).iter().map(|value| value.map(i64::from)).collect()),
        Type::Date => {
            let days = array(values.date()?.physical());
            StoredColumn::Long(days.iter().map(|days| time::midnight(*days?, zone)).collect())
        }
        Type::Decimal { scale, form, .. } => {
            let units = array(values.decimal()?.physical());
            match form {
                DecimalForm::Long => StoredColumn::Long(map(&units, |units| units as i64)),
                DecimalForm::Double => StoredColumn::Double(map(&units, |units| number::decimal_double(units, scale))),
                DecimalForm::String => StoredColumn::String(Utf8ViewArray::from_slice(
                    units.iter().map(|units| Some(number::decimal_text(*units?, scale))).collect::<Vec<_>>(),
                )),
            }
        }
    })
}

pub fn array<T: PolarsDataType>(chunked: &ChunkedArray<T>) -> T::Array {
    chunked.rechunk().downcast_as_array().clone()
}

fn map<T: NativeType, U: NativeType>(array: &PrimitiveArray<T>, convert: impl Fn(T) -> U) -> PrimitiveArray<U> {
    PrimitiveArray::from_vec(array.values_iter().map(|&value| convert(value)).collect())
        .with_validity(array.validity().cloned())
}
