//! What a metric keeps of one group's values, and the value that it ends with.

use polars_arrow::array::{PrimitiveArray, StaticArray, Utf8ViewArray};
use polars_core::prelude::{Column, DataType, IntoColumn, TimeUnit};
use serde::{Deserialize, Serialize};

use super::exact_sum::ExactSum;
use crate::error::{Error, Result};
use crate::job::{Function, Metric};
use crate::schema::Type;
use crate::transform::{Scalar, array, decimal_text};

/// A value of a metric's argument. Every exact type is a count of its units.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Units(i128),
    Double(f64),
    Text(&'a str),
}

/// A metric's argument for some rows.
pub enum Values {
    Units(PrimitiveArray<i128>),
    Doubles(PrimitiveArray<f64>),
    Texts(Utf8ViewArray),
}

impl Values {
    pub fn new(column: &Column, pinned: Type) -> Result<Self> {
        let units =
            |column: &Column| Ok(Self::Units(array(column.to_physical_repr().strict_cast(&DataType::Int128)?.i128()?)));
        match pinned {
            Type::String => Ok(Self::Texts(array(column.cast(&DataType::String)?.str()?))),
            Type::Double => match array(column.cast(&DataType::Float64)?.f64()?) {
                doubles if doubles.iter().flatten().all(|value| value.is_finite()) => Ok(Self::Doubles(doubles)),
                _ => Err(Error::data("a value is not finite")),
            },
            Type::Timestamp => units(&column.datetime()?.cast_time_unit(TimeUnit::Microseconds).into_column()),
            _ => units(column),
        }
    }

    pub fn get(&self, row: usize) -> Option<Value<'_>> {
        match self {
            Self::Units(array) => array.get(row).map(Value::Units),
            Self::Doubles(array) => array.get(row).map(|value| Value::Double(value + 0.0)),
            Self::Texts(array) => array.get(row).map(Value::Text),
        }
    }
}

impl Value<'_> {
    /// Equal values, and only those, give equal bytes.
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Units(units) => out.extend(units.to_le_bytes()),
            Self::Double(value) => out.extend(value.to_le_bytes()),
            Self::Text(text) => out.extend_from_slice(text.as_bytes()),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Aggregate {
    /// Of the values that were not null.
    pub count: u64,
    kept: Kept,
}

/// The sum, or the extreme so far.
#[derive(Clone, Default, Serialize, Deserialize)]
enum Kept {
    #[default]
    Nothing,
    Units(i128),
    Double(f64),
    Text(String),
    Doubles(ExactSum),
}

/// A sum or an extreme of exact values, with one more.
#[inline(always)]
pub fn combine(function: Function, own: i128, more: i128) -> Result<i128> {
    match function {
        Function::Min => Ok(own.min(more)),
        Function::Max => Ok(own.max(more)),
        _ => own.checked_add(more).ok_or_else(overflow),
    }
}

impl Aggregate {
    /// Of so many exact values, which `combine` has made these units of.
    pub fn exact(count: u64, units: Option<i128>) -> Self {
        Self { count, kept: units.filter(|_| count > 0).map_or(Kept::Nothing, Kept::Units) }
    }

    /// Gives how many more bytes it holds.
    #[inline]
    pub fn add(&mut self, function: Function, value: Value) -> Result<usize> {
        self.count += 1;
        let is_min = function == Function::Min;
        match (function, &mut self.kept, value) {
            (Function::Count | Function::CountDistinct, ..) => {}
            (_, Kept::Units(own), Value::Units(units)) => *own = combine(function, *own, units)?,
            (_, Kept::Doubles(total), Value::Double(value)) => total.add(value),
            (Function::Sum | Function::Average, kept, Value::Double(value)) => {
                let mut total = ExactSum::default();
                total.add(value);
                *kept = Kept::Doubles(total);
                return Ok(128);
            }
            (_, Kept::Double(own), Value::Double(value)) if (*own <= value) == is_min => {}
            (_, Kept::Text(own), Value::Text(text)) if (own.as_str() <= text) == is_min => {}
            (_, kept, Value::Units(units)) => *kept = Kept::Units(units),
            (_, kept, Value::Double(value)) => *kept = Kept::Double(value),
            (_, kept, Value::Text(text)) => {
                *kept = Kept::Text(text.to_owned());
                return Ok(text.len());
            }
        }
        Ok(0)
    }

    pub fn absorb(&mut self, function: Function, other: Self) -> Result<()> {
        let count = self.count + other.count;
        match (&mut self.kept, other.kept) {
            (_, Kept::Nothing) => {}
            (Kept::Doubles(total), Kept::Doubles(more)) => total.absorb(more),
            (own, more @ Kept::Doubles(_)) => *own = more,
            (_, Kept::Units(units)) => drop(self.add(function, Value::Units(units))?),
            (_, Kept::Double(value)) => drop(self.add(function, Value::Double(value))?),
            (_, Kept::Text(text)) => drop(self.add(function, Value::Text(&text))?),
        }
        self.count = count;
        Ok(())
    }

    pub fn value(&self, metric: &Metric) -> Scalar<'_> {
        let is_average = metric.function == Function::Average;
        match (&self.kept, metric.argument.map(|(_, pinned)| pinned)) {
            _ if matches!(metric.function, Function::Count | Function::CountDistinct) => Scalar::Int(self.count as i64),
            (Kept::Nothing, _) => Scalar::Null,
            (Kept::Double(value), _) => Scalar::Float(*value),
            (Kept::Text(text), _) => Scalar::Text(text),
            (Kept::Doubles(total), _) => {
                Scalar::Float(total.clone().value() / if is_average { self.count as f64 } else { 1.0 })
            }
            (&Kept::Units(units), Some(Type::Timestamp)) => Scalar::Instant(units as i64),
            (&Kept::Units(units), Some(Type::Date)) => Scalar::Date(units as i32),
            (&Kept::Units(units), Some(Type::Boolean)) => Scalar::Bool(units != 0),
            (&Kept::Units(units), pinned) => {
                let scale = if let Some(Type::Decimal { scale, .. }) = pinned { scale } else { 0 };
                if is_average { quotient(units, scale, self.count, metric) } else { Scalar::Decimal { units, scale } }
            }
        }
    }
}

/// With more places than any pinned type has, cut off and not rounded, so that pinning rounds it only once.
fn quotient(units: i128, scale: u32, count: u64, metric: &Metric) -> Scalar<'static> {
    // The usual average has its argument's scale, and needs no digits to be written out.
    if metric.column.round && matches!(metric.column.pinned, Type::Decimal { scale: own, .. } if own == scale) {
        let (whole, rest) = (units / i128::from(count), (units % i128::from(count)) as i64);
        return Scalar::Decimal { units: whole + i128::from(rest * 2 / count as i64), scale };
    }
    let (count, mut rest) = (u128::from(count), units.unsigned_abs() % u128::from(count));
    let whole = decimal_text((units.unsigned_abs() / count) as i128, scale);
    let mut digits = format!("{}{whole}{}", if units < 0 { "-" } else { "" }, if scale == 0 { "." } else { "" });
    for _ in 0..3 {
        rest *= 10u128.pow(18);
        digits += &format!("{:018}", rest / count);
        rest %= count;
    }
    Scalar::LongDecimal(digits.into())
}

#[cold]
fn overflow() -> Error {
    Error::data("the sum overflows 38 digits")
}
