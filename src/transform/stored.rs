//! A pinned frame in the three kinds that files and segments hold.

use chrono_tz::Tz;
use polars_arrow::array::{PrimitiveArray, Utf8ViewArray};
use polars_arrow::types::NativeType;
use polars_core::prelude::{ChunkedArray, Column, DataFrame, PolarsDataType};

use super::{number, time};
use crate::error::Result;
use crate::schema::{DecimalForm, Schema, Type};

/// Timestamps are still in microseconds here; they are split once the rows are sorted.
pub struct Stored {
    pub(super) columns: Vec<StoredColumn>,
    /// Each row's `__time`.
    pub times: Vec<i64>,
}

pub(super) enum StoredColumn {
    Long(PrimitiveArray<i64>),
    Double(PrimitiveArray<f64>),
    String(Utf8ViewArray),
}

impl Stored {
    pub fn new(schema: &Schema, frame: &DataFrame) -> Result<Self> {
        let columns = schema.columns.iter().zip(frame.columns()).enumerate().map(|(position, (column, values))| {
            stored(column.pinned, values, if position == 0 { schema.zone } else { Tz::UTC })
        });
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let times = match (&columns[0], schema.time().pinned) {
            (StoredColumn::Long(micros), Type::Timestamp) => micros.values_iter().map(|t| t.div_euclid(1000)).collect(),
            (StoredColumn::Long(millis), _) => millis.values().as_slice().to_vec(),
            _ => unreachable!("the time column is a timestamp or a date"),
        };
        Ok(Self { columns, times })
    }
}

fn stored(pinned: Type, values: &Column, zone: Tz) -> Result<StoredColumn> {
    Ok(match pinned {
        Type::String => StoredColumn::String(array(values.str()?)),
        Type::Long => StoredColumn::Long(array(values.i64()?)),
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
