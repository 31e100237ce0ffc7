//! Arithmetic that loses no digit silently.
//!
//! On its own, Polars rounds a product of decimals to the larger scale, rounds halves to even, and lets integers wrap.

use polars_core::prelude::arity::broadcast_try_binary_elementwise as each;
use polars_core::prelude::{
    Column, DataType, Field, Float64Chunked, Int128Chunked, IntoColumn, NonExistent, PolarsResult, Schema, polars_bail,
    polars_err,
};
use polars_lazy::prelude::{IntoLazy, col, lit};
use polars_plan::prelude::udf::UserDefinedFunction;
use polars_plan::prelude::{BaseColumnUdf, FunctionOptions};
use polars_sql::function_registry::FunctionRegistry;

/// The places of a quotient of decimals. Pinning it to fewer then needs `round = true`.
pub const QUOTIENT_SCALE: usize = 18;
pub const PRECISION: usize = 38;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    /// Half away from zero, to so many places.
    Round,
    /// Gives a value room to be summed.
    Widen,
    /// What the clocks of a timestamp's zone show.
    WallClock,
}

pub struct Functions;

impl FunctionRegistry for Functions {
    fn register(&mut self, name: &str, _: UserDefinedFunction) -> PolarsResult<()> {
        polars_bail!(InvalidOperation: "`{name}` cannot be added")
    }

    fn get_udf(&self, name: &str) -> PolarsResult<Option<UserDefinedFunction>> {
        Ok(Operation::named(name).map(|operation| {
            let run = move |columns: &mut [Column]| operation.apply(columns);
            let describe = move |_: &Schema, fields: &[Field]| {
                let empty = |field: &Field| {
                    Ok(Column::new_empty(field.name.clone(), &field.dtype.clone().materialize_unknown(true)?))
                };
                Ok(operation.apply(&fields.iter().map(empty).collect::<PolarsResult<Vec<_>>>()?)?.field().into_owned())
            };
            let function = UserDefinedFunction::new(name.into(), BaseColumnUdf::new(run, describe));
            UserDefinedFunction { options: FunctionOptions::elementwise(), ..function }
        }))
    }

    fn contains(&self, name: &str) -> bool {
        Operation::named(name).is_some()
    }
}

impl Operation {
    pub fn name(self) -> String {
        format!("exact_{self:?}").to_lowercase()
    }

    fn named(name: &str) -> Option<Self> {
        use Operation::*;
        [Add, Subtract, Multiply, Divide, Remainder, Round, Widen, WallClock]
            .into_iter()
            .find(|operation| operation.name() == name)
    }

    fn apply(self, columns: &[Column]) -> PolarsResult<Column> {
        match (self, columns) {
            (Self::Widen, [only]) => scale(only).map_or(Ok(only.clone()), |scale| decimal(only, scale)),
            (Self::WallClock, [only]) if matches!(only.dtype(), DataType::Datetime(_, Some(_))) => {
                let local = col(only.name().clone()).dt().replace_time_zone(None, lit("raise"), NonExistent::Raise);
                Ok(only.clone().into_frame().lazy().select([local]).collect()?.columns()[0].clone())
            }
            (Self::WallClock, [only]) => Ok(only.clone()),
            (Self::Round, [values, places]) => round(values, places),
            (Self::Widen | Self::WallClock, _) | (_, [] | [_] | [_, _, _, ..]) => {
                polars_bail!(InvalidOperation: "wrong number of arguments")
            }
            (_, [a, b]) => self.calculate(a, b),
        }
    }

    fn calculate(self, a: &Column, b: &Column) -> PolarsResult<Column> {
        let double = |column: &Column| column.strict_cast(&DataType::Float64);
        if a.dtype().is_string() || b.dtype().is_string() {
            polars_bail!(InvalidOperation: "arithmetic needs numbers: cast the string, or join strings with ||");
        }
        if matches!(self, Self::Divide | Self::Remainder)
            && double(b)?.f64()?.iter().any(|divisor| divisor == Some(0.0))
        {
            polars_bail!(ComputeError: "a divisor is zero; CASE and WHERE do not guard a division, but NULLIF(divisor, 0) does");
        }
        let (Some(a_scale), Some(b_scale)) = (scale(a), scale(b)) else {
            return if a.dtype().is_float() || b.dtype().is_float() {
                self.on(&double(a)?, &double(b)?)
            } else {
                self.on(a, b)
            };
        };
        if let Some(product) = (self == Self::Multiply && a_scale + b_scale < QUOTIENT_SCALE)
            .then(|| small_product(a, b, a_scale + b_scale))
            .flatten()
        {
            return Ok(product);
        }
        let scale = match self {
            Self::Multiply => a_scale + b_scale,
            Self::Divide => QUOTIENT_SCALE.max(a_scale).max(b_scale),
            _ => a_scale.max(b_scale),
        };
        if scale >= 2 * QUOTIENT_SCALE {
            polars_bail!(InvalidOperation: "a product would have {scale} decimal places: cast its quotients to fewer, or divide last");
        }
        // Decimals are checked for overflow, and so is the cast back.
        let result = self.on(&decimal(a, scale)?, &decimal(b, scale)?)?;
        let is_whole = a.dtype().is_integer() && b.dtype().is_integer() && self != Self::Divide;
        if is_whole { result.strict_cast(&DataType::Int64) } else { Ok(result) }
    }

    /// Decimals must have one scale.
    fn on(self, a: &Column, b: &Column) -> PolarsResult<Column> {
        match (self, a.try_decimal().zip(b.try_decimal())) {
            (Self::Add, _) => a + b,
            (Self::Subtract, _) => a - b,
            (Self::Multiply, _) => a * b,
            (Self::Divide, _) => a / b,
            // SQL's has the sign of the dividend, and Polars' that of the divisor.
            (_, Some((a, b))) => {
                let rest =
                    |a: Option<i128>, b: Option<i128>| PolarsResult::Ok(a.zip(b).and_then(|(a, b)| a.checked_rem(b)));
                let rest: Int128Chunked = each(a.physical(), b.physical(), rest)?;
                Ok(rest.into_decimal_unchecked(PRECISION, a.scale()).into_column())
            }
            (_, None) => polars_bail!(InvalidOperation: "`%` needs longs or decimals"),
        }
    }
}

/// A price times a quantity, which cannot overflow and needs no rescaling. None for any other product.
fn small_product(a: &Column, b: &Column, scale: usize) -> Option<Column> {
    let is_small = |column: &Column| matches!(column.dtype(), DataType::Decimal(..=18, _) | DataType::Int64);
    let units = |column: &Column| column.to_physical_repr().cast(&DataType::Int128).ok();
    let product = (is_small(a) && is_small(b) && scale > 0).then(|| (units(a)? * units(b)?).ok())??;
    Some(product.i128().ok()?.clone().into_decimal_unchecked(PRECISION, scale).into_column())
}

/// The type stays as it is. What is no number is left for a cast to deal with.
fn round(values: &Column, places: &Column) -> PolarsResult<Column> {
    let places = places.strict_cast(&DataType::Int32)?;
    if values.dtype().is_float() {
        let round = |value: Option<f64>, places: Option<i32>| {
            PolarsResult::Ok(
                value.zip(places.map(|places| 10f64.powi(places))).map(|(value, unit)| (value * unit).round() / unit),
            )
        };
        let rounded: Float64Chunked = each(values.cast(&DataType::Float64)?.f64()?, places.i32()?, round)?;
        return Ok(rounded.into_column());
    }
    let Some(scale) = scale(values) else { return Ok(values.clone()) };
    let round = |units: Option<i128>, places: Option<i32>| {
        let Some((units, places)) = units.zip(places) else { return Ok(None) };
        let step = 10i128.pow((scale as i32).saturating_sub(places).clamp(0, PRECISION as i32) as u32);
        let rounded = units.checked_add(step / 2 * units.signum()).map(|units| Some(units / step * step));
        rounded.ok_or_else(|| polars_err!(ComputeError: "a rounded value overflows"))
    };
    let rounded: Int128Chunked = each(decimal(values, scale)?.decimal()?.physical(), places.i32()?, round)?;
    let rounded = rounded.into_decimal_unchecked(PRECISION, scale).into_column();
    if values.dtype().is_integer() { rounded.strict_cast(&DataType::Int64) } else { Ok(rounded) }
}

fn decimal(column: &Column, scale: usize) -> PolarsResult<Column> {
    column.strict_cast(&DataType::Decimal(PRECISION, scale))
}

/// None unless it is an exact number.
fn scale(column: &Column) -> Option<usize> {
    match column.dtype() {
        DataType::Decimal(_, scale) => Some(*scale),
        other => other.is_integer().then_some(0),
    }
}
