//! A pinned frame in the three kinds that files and segments hold.

use std::borrow::Cow;
use std::ops::Range;

use chrono_tz::Tz;
use polars_arrow::array::{MutableBinaryViewArray, PrimitiveArray, StaticArray, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::types::NativeType;
use polars_core::prelude::{
    BooleanChunked, ChunkFilter, ChunkTake, ChunkedArray, Column, DataFrame, Float64Chunked, IdxCa, Int64Chunked,
    PolarsDataType, StringChunked,
};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{number, time};
use crate::error::Result;
use crate::part::{NULL_ID, Part, Values};
use crate::schema::{DecimalForm, Field, Kind, Schema, Type};

/// One column for each of the schema's fields.
pub struct Stored {
    pub columns: Vec<StoredColumn>,
}

pub enum StoredColumn {
    Long(PrimitiveArray<i64>),
    Double(PrimitiveArray<f64>),
    String(Utf8ViewArray),
}

impl Stored {
    pub fn new(schema: &Schema, frame: &DataFrame, file: Option<&str>) -> Result<Self> {
        let mut columns = Vec::new();
        for (position, (column, values)) in schema.columns.iter().zip(frame.columns()).enumerate() {
            match stored(column.pinned, values, if position == 0 { schema.zone } else { Tz::UTC })? {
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
    pub fn unpack(part: &Part, fields: &[Field], rows: Range<usize>) -> Result<Self> {
        let mut packed = part.columns.iter().peekable();
        let column = |field: &Field| {
            Ok(match packed.next_if(|packed| packed.field == *field).map(|packed| packed.unpack(rows.clone())) {
                None => StoredColumn::from_cells(field.kind, rows.clone().map(|_| Cell::Null)),
                Some(Values::Long(array)) => StoredColumn::Long(array),
                Some(Values::Double(array)) => StoredColumn::Double(array),
                Some(Values::String { dictionary, ids }) => {
                    let validity = Bitmap::from_trusted_len_iter(ids.iter().map(|&id| id != NULL_ID));
                    StoredColumn::String(
                        take(dictionary, &IdxCa::from_vec("".into(), ids))?.with_validity(Some(validity)),
                    )
                }
            })
        };
        Ok(Self { columns: fields.iter().map(column).collect::<Result<_>>()? })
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

    #[inline]
    pub fn cell(&self, row: usize) -> Cell<'_> {
        match self {
            Self::Long(array) => array.get(row).map_or(Cell::Null, Cell::Long),
            Self::Double(array) => array.get(row).map_or(Cell::Null, Cell::Double),
            Self::String(array) => array.get(row).map_or(Cell::Null, |text| Cell::String(text.into())),
        }
    }
}

fn take(strings: &Utf8ViewArray, rows: &IdxCa) -> Result<Utf8ViewArray> {
    Ok(array(&StringChunked::from(strings.clone()).take(rows)?))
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

fn array<T: PolarsDataType>(chunked: &ChunkedArray<T>) -> T::Array {
    chunked.rechunk().downcast_as_array().clone()
}

fn map<T: NativeType, U: NativeType>(array: &PrimitiveArray<T>, convert: impl Fn(T) -> U) -> PrimitiveArray<U> {
    PrimitiveArray::from_vec(array.values_iter().map(|&value| convert(value)).collect())
        .with_validity(array.validity().cloned())
}
