//! One column of a frame while it is being pinned.

use polars_arrow::array::{MutableBooleanArray, MutablePrimitiveArray, Utf8ViewArray};
use polars_core::prelude::{self as polars, IntoColumn, IntoSeries, TimeUnit};

use super::strings::Strings;
use crate::schema::{Column, Type};

pub enum Builder {
    String(Strings),
    /// The whole column of a frame.
    Borrowed(Utf8ViewArray),
    Long(MutablePrimitiveArray<i64>),
    Double(MutablePrimitiveArray<f64>),
    Boolean(MutableBooleanArray),
    Decimal(MutablePrimitiveArray<i128>),
    Date(MutablePrimitiveArray<i32>),
}

impl Builder {
    pub fn new(pinned: Type, rows: usize) -> Self {
        match pinned {
            Type::String => Self::String(Strings::with_capacity(rows)),
            Type::Long | Type::Timestamp | Type::Op => Self::Long(MutablePrimitiveArray::with_capacity(rows)),
            Type::Double => Self::Double(MutablePrimitiveArray::with_capacity(rows)),
            Type::Boolean => Self::Boolean(MutableBooleanArray::with_capacity(rows)),
            Type::Decimal { .. } => Self::Decimal(MutablePrimitiveArray::with_capacity(rows)),
            Type::Date => Self::Date(MutablePrimitiveArray::with_capacity(rows)),
        }
    }

    pub fn rows(&self) -> usize {
        use polars_arrow::array::MutableArray;
        match self {
            Self::String(strings) => strings.rows(),
            Self::Borrowed(array) => array.views().len(),
            Self::Long(array) => array.len(),
            Self::Double(array) => array.len(),
            Self::Boolean(array) => array.len(),
            Self::Decimal(array) => array.len(),
            Self::Date(array) => array.len(),
        }
    }

    pub fn finish(self, column: &Column) -> polars::Column {
        use polars::{BooleanChunked, Float64Chunked, Int32Chunked, Int64Chunked, Int128Chunked, StringChunked};
        let name = column.name.as_str().into();
        let series = match (self, column.pinned) {
            (Self::String(strings), _) => StringChunked::with_chunk(name, strings.finish()).into_series(),
            (Self::Borrowed(array), _) => StringChunked::with_chunk(name, array).into_series(),
            (Self::Long(array), Type::Timestamp) => {
                Int64Chunked::with_chunk(name, array.freeze()).into_datetime(TimeUnit::Microseconds, None).into_series()
            }
            (Self::Long(array), _) => Int64Chunked::with_chunk(name, array.freeze()).into_series(),
            (Self::Double(array), _) => Float64Chunked::with_chunk(name, array.freeze()).into_series(),
            (Self::Boolean(array), _) => BooleanChunked::with_chunk(name, array.freeze()).into_series(),
            (Self::Decimal(array), Type::Decimal { precision, scale, .. }) => {
                Int128Chunked::with_chunk(name, array.freeze())
                    .into_decimal_unchecked(precision as usize, scale as usize)
                    .into_series()
            }
            (Self::Decimal(_), _) => unreachable!("a builder follows its column's type"),
            (Self::Date(array), _) => Int32Chunked::with_chunk(name, array.freeze()).into_date().into_series(),
        };
        series.into_column()
    }
}
