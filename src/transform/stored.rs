//! A pinned frame in the three kinds that files and segments hold.

use chrono_tz::Tz;
use polars_arrow::array::{PrimitiveArray, Utf8ViewArray};
use polars_arrow::bitmap::Bitmap;
use polars_arrow::types::NativeType;
use polars_core::prelude::{ChunkedArray, Column, DataFrame, PolarsDataType};

use super::{number, time};
use crate::error::Result;
use crate::schema::{DecimalForm, Schema, Type};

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
    pub fn new(schema: &Schema, frame: &DataFrame) -> Result<Self> {
        let mut columns = Vec::new();
        for (position, (column, values)) in schema.columns.iter().zip(frame.columns()).enumerate() {
            match stored(column.pinned, values, if position == 0 { schema.zone } else { Tz::UTC })? {
                StoredColumn::Long(micros) if column.pinned == Type::Timestamp => {
                    columns.extend(split(&micros).map(StoredColumn::Long))
                }
                other => columns.push(other),
            }
        }
        Ok(Self { columns })
    }

    /// Each row's `__time`.
    pub fn times(&self) -> &[i64] {
        match &self.columns[0] {
            StoredColumn::Long(times) => times.values(),
            _ => unreachable!("`__time` is a long"),
        }
    }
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
