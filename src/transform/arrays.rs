//! Pins values that are in Arrow arrays already.

use polars_arrow::array::{
    Array, BinaryViewArray, BooleanArray, FixedSizeBinaryArray, PrimitiveArray, StaticArray, Utf8ViewArray,
};
use polars_arrow::datatypes::{ArrowDataType, TimeUnit};
use polars_core::prelude::{Column, CompatLevel, DataFrame};

use super::{Pinner, Scalar};
use crate::error::Result;
use crate::part::even_ranges;

pub fn is_pinnable(data_type: &ArrowDataType) -> bool {
    use ArrowDataType::*;
    matches!(
        data_type,
        Null | Boolean
            | Int8
            | Int16
            | Int32
            | Int64
            | UInt8
            | UInt16
            | UInt32
            | UInt64
            | Float32
            | Float64
            | Decimal(..=38, _)
            | Date32
            | Timestamp(..)
            | Utf8View
            | BinaryView
            | FixedSizeBinary(_)
    )
}

/// Pins a frame whose columns are the pinner's, in order, and gives the result to `emit` in pieces.
pub fn pin_frame(frame: &DataFrame, pinner: &mut Pinner, mut emit: impl FnMut(DataFrame) -> Result<()>) -> Result<()> {
    let array = |column: &Column| column.as_materialized_series().rechunk().to_arrow(0, CompatLevel::newest());
    let arrays: Vec<_> = frame.columns().iter().map(array).collect();
    for rows in even_ranges(0..frame.height(), Pinner::FRAME_ROWS) {
        let mut wanted = rows.collect();
        arrays.iter().enumerate().for_each(|(position, array)| pinner.take_array(position, &**array, &mut wanted));
        emit(pinner.take_frame()?)?;
    }
    Ok(())
}

impl Pinner<'_> {
    /// Takes one column's values for the `wanted` rows. The first column, the time, decides which those are.
    pub fn take_values<'v>(
        &mut self,
        position: usize,
        wanted: &mut Vec<usize>,
        value: impl Fn(usize) -> Option<Scalar<'v>>,
    ) {
        // Returning each value through memory would cost more than pinning it.
        match position {
            0 => wanted.retain(|&row| self.admit(&value(row).unwrap_or(Scalar::Null))),
            _ => self.extend(
                position,
                wanted.iter().map(
                    #[inline(always)]
                    |&row| value(row).unwrap_or(Scalar::Null),
                ),
            ),
        }
    }

    /// The same, from an array of a type that [`is_pinnable`].
    pub fn take_array(&mut self, position: usize, array: &dyn Array, wanted: &mut Vec<usize>) {
        macro_rules! each {
            ($array:ty, $convert:expr) => {{
                let array = array.as_any().downcast_ref::<$array>().expect("an array follows its type");
                self.take_values(position, wanted, |row| array.get(row).map($convert))
            }};
        }
        fn int(value: impl Into<i64>) -> Scalar<'static> {
            Scalar::Int(value.into())
        }
        match array.dtype() {
            ArrowDataType::Boolean => each!(BooleanArray, Scalar::Bool),
            ArrowDataType::Int8 => each!(PrimitiveArray<i8>, int),
            ArrowDataType::Int16 => each!(PrimitiveArray<i16>, int),
            ArrowDataType::Int32 => each!(PrimitiveArray<i32>, int),
            ArrowDataType::Int64 => each!(PrimitiveArray<i64>, int),
            ArrowDataType::UInt8 => each!(PrimitiveArray<u8>, int),
            ArrowDataType::UInt16 => each!(PrimitiveArray<u16>, int),
            ArrowDataType::UInt32 => each!(PrimitiveArray<u32>, int),
            ArrowDataType::UInt64 => {
                each!(PrimitiveArray<u64>, |value| Scalar::Decimal { units: value.into(), scale: 0 })
            }
            ArrowDataType::Float32 => each!(PrimitiveArray<f32>, Scalar::single),
            ArrowDataType::Float64 => each!(PrimitiveArray<f64>, Scalar::Float),
            ArrowDataType::Decimal(_, scale) => {
                each!(PrimitiveArray<i128>, |units| Scalar::Decimal { units, scale: *scale as u32 })
            }
            ArrowDataType::Date32 => each!(PrimitiveArray<i32>, Scalar::Date),
            ArrowDataType::Timestamp(unit, zone) => each!(PrimitiveArray<i64>, |count: i64| {
                let micros = match unit {
                    TimeUnit::Second => count.saturating_mul(1_000_000),
                    TimeUnit::Millisecond => count.saturating_mul(1000),
                    TimeUnit::Microsecond => count,
                    TimeUnit::Nanosecond => count.div_euclid(1000),
                };
                if zone.is_some() { Scalar::Instant(micros) } else { Scalar::Local(micros) }
            }),
            ArrowDataType::Utf8View if position > 0 => {
                self.extend_strings(
                    position,
                    array.as_any().downcast_ref().expect("an array follows its type"),
                    wanted,
                );
            }
            ArrowDataType::Utf8View => each!(Utf8ViewArray, Scalar::Text),
            // Older writers do not mark their strings as such.
            ArrowDataType::BinaryView => {
                each!(BinaryViewArray, |bytes| str::from_utf8(bytes).map_or(Scalar::Bytes(bytes), Scalar::Text))
            }
            ArrowDataType::FixedSizeBinary(_) => each!(FixedSizeBinaryArray, Scalar::Bytes),
            _ => self.take_values(position, wanted, |_| None),
        }
    }
}
