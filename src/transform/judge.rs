//! What becomes of an invalid value, and what is said of it.

use polars_core::prelude::{self as polars, DataFrame};

use super::{Invalid, Scalar, Tally, number};
use crate::error::excerpt;
use crate::schema::{Column, OnInvalid, Schema, Type};

/// Applies a column's policy on invalid values.
pub struct Judge<'a> {
    pub column: &'a Column,
    pub row: usize,
    pub fault: &'a mut Option<(usize, String)>,
    pub tally: &'a mut Tally,
}

impl Judge<'_> {
    #[inline(always)]
    pub fn pin<'v, T>(
        &mut self,
        value: &Scalar<'v>,
        convert: impl FnOnce(&Scalar<'v>) -> Result<T, Invalid>,
    ) -> Option<T> {
        self.row += 1;
        let pinned = match value {
            Scalar::Null => return None,
            Scalar::Unusable { why, .. } => Err(*why),
            _ => convert(value),
        };
        pinned.inspect_err(|why| self.refuse(value, why)).ok()
    }

    #[cold]
    fn refuse(&mut self, value: &Scalar, why: Invalid) {
        let remedy = match self.column.pinned {
            Type::Op => "Fix the value",
            _ => "Fix the value, pin another type, or set `on_invalid = \"null\"` on the column",
        };
        match self.column.on_invalid {
            OnInvalid::Null => *self.tally.nulled.entry(self.column.name.clone()).or_default() += 1,
            OnInvalid::Fail => {
                self.fault
                    .get_or_insert_with(|| (self.row - 1, format!("{}\n{remedy}", complaint(self.column, value, why))));
            }
        }
    }
}

pub fn complaint(column: &Column, value: &Scalar, why: Invalid) -> String {
    let shown = excerpt(&value.to_string(), 80);
    let shown = if let Scalar::Text(_) = value { format!("{shown:?}") } else { shown };
    format!("column `{}`: {shown} is not a valid {}: {why}", column.name, column.pinned)
}

/// Enough of a row to find it in the source.
pub fn show(frame: &DataFrame, first_column: usize, row: usize, schema: &Schema) -> String {
    let ops = schema.columns.iter().filter(|column| column.pinned == Type::Op).count();
    let cells = frame.columns()[first_column..frame.width() - ops].iter().filter_map(|column| {
        let shown = match column.get(row).ok()? {
            polars::AnyValue::Null => return None,
            polars::AnyValue::Datetime(micros, ..) | polars::AnyValue::DatetimeOwned(micros, ..) => {
                Scalar::Instant(micros).to_string()
            }
            polars::AnyValue::Date(days) => Scalar::Date(days).to_string(),
            polars::AnyValue::Decimal(units, _, scale) => number::decimal_text(units, scale as u32),
            polars::AnyValue::String(text) => format!("{:?}", excerpt(text, 40)),
            polars::AnyValue::Float64(value) => value.to_string(),
            other => other.to_string(),
        };
        Some(format!("{} = {shown}", column.name()))
    });
    cells.take(6).collect::<Vec<_>>().join(", ")
}
