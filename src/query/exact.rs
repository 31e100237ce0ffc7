//! Arithmetic that loses no digit silently.
//!
//! On its own, Polars reads `1.19` as a double, rounds a product of decimals to the larger scale, and lets integers wrap
//! around. So a query's literals, operators and sums are rewritten to the functions here.

use std::ops::ControlFlow;

use polars_core::prelude::{Column, DataType, Field, PolarsResult, Schema, polars_bail};
use polars_plan::prelude::udf::UserDefinedFunction;
use polars_plan::prelude::{BaseColumnUdf, FunctionOptions};
use polars_sql::function_registry::FunctionRegistry;
use sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Statement, Value, visit_expressions_mut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

/// The places of a quotient of decimals. Pinning it to fewer then needs `round = true`.
pub const QUOTIENT_SCALE: usize = 18;
const PRECISION: usize = 38;

#[derive(Clone, Copy, PartialEq)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    /// Gives a value room to be summed.
    Widen,
}

const NAMES: [(&str, Operation); 6] = [
    ("exact_add", Operation::Add),
    ("exact_subtract", Operation::Subtract),
    ("exact_multiply", Operation::Multiply),
    ("exact_divide", Operation::Divide),
    ("exact_remainder", Operation::Remainder),
    ("exact_widen", Operation::Widen),
];

pub fn rewrite(statement: &mut Statement) {
    let _ = visit_expressions_mut(statement, |expression| {
        rewrite_one(expression);
        ControlFlow::<()>::Continue(())
    });
}

fn rewrite_one(expression: &mut Expr) {
    let is_interval = |side: &Expr| matches!(side, Expr::Interval(_));
    match expression {
        Expr::Value(value) => {
            if let Value::Number(digits, _) = &value.value
                && let Some((_, fraction)) = digits.split_once('.').filter(|_| !digits.contains(['e', 'E']))
            {
                *expression = parse(&format!("CAST('{digits}' AS DECIMAL({PRECISION}, {}))", fraction.len()));
            }
        }
        Expr::BinaryOp { left, op, right } if !is_interval(left) && !is_interval(right) => {
            let operation = match op {
                BinaryOperator::Plus => Operation::Add,
                BinaryOperator::Minus => Operation::Subtract,
                BinaryOperator::Multiply => Operation::Multiply,
                BinaryOperator::Divide => Operation::Divide,
                BinaryOperator::Modulo => Operation::Remainder,
                _ => return,
            };
            *expression = call(operation, [left, right].map(|side| std::mem::replace(&mut **side, parse("0"))));
        }
        Expr::Function(function) if function.name.to_string().eq_ignore_ascii_case("sum") => {
            if let FunctionArguments::List(list) = &mut function.args
                && let [FunctionArg::Unnamed(FunctionArgExpr::Expr(summed))] = &mut list.args[..]
            {
                *summed = call(Operation::Widen, [summed.clone()]);
            }
        }
        _ => {}
    }
}

fn parse(sql: &str) -> Expr {
    Parser::new(&GenericDialect).try_with_sql(sql).and_then(|mut parser| parser.parse_expr()).expect("it is valid SQL")
}

fn call<const N: usize>(operation: Operation, arguments: [Expr; N]) -> Expr {
    let (name, _) = NAMES.iter().find(|(_, named)| *named == operation).expect("each has a name");
    let mut call = parse(&format!("{name}()"));
    if let Expr::Function(function) = &mut call
        && let FunctionArguments::List(list) = &mut function.args
    {
        list.args.extend(arguments.map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))));
    }
    call
}

pub struct Functions;

impl FunctionRegistry for Functions {
    fn register(&mut self, name: &str, _: UserDefinedFunction) -> PolarsResult<()> {
        polars_bail!(InvalidOperation: "`{name}` cannot be added")
    }

    fn get_udf(&self, name: &str) -> PolarsResult<Option<UserDefinedFunction>> {
        Ok(NAMES.iter().find(|(own, _)| *own == name).map(|&(name, operation)| {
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
        NAMES.iter().any(|(own, _)| *own == name)
    }
}

impl Operation {
    fn apply(self, columns: &[Column]) -> PolarsResult<Column> {
        let decimal = |column: &Column, scale: usize| column.strict_cast(&DataType::Decimal(PRECISION, scale));
        let (a, b) = match columns {
            [only] if self == Self::Widen => return scale(only).map_or(Ok(only.clone()), |scale| decimal(only, scale)),
            [a, b] if self != Self::Widen => (a, b),
            _ => polars_bail!(InvalidOperation: "wrong number of arguments"),
        };
        let are_integers = a.dtype().is_integer() && b.dtype().is_integer();
        let (Some(a_scale), Some(b_scale)) = (scale(a), scale(b)) else {
            let is_float = a.dtype().is_float() || b.dtype().is_float();
            let double = |column: &Column| column.strict_cast(&DataType::Float64);
            return if is_float { self.on(&double(a)?, &double(b)?) } else { self.on(a, b) };
        };
        let scale = match self {
            Self::Multiply => a_scale + b_scale,
            Self::Divide => QUOTIENT_SCALE.max(a_scale).max(b_scale),
            _ => a_scale.max(b_scale),
        };
        // Decimals are checked for overflow, and so is the cast back.
        let result = self.on(&decimal(a, scale)?, &decimal(b, scale)?)?;
        if are_integers && self != Self::Divide { result.strict_cast(&DataType::Int64) } else { Ok(result) }
    }

    fn on(self, a: &Column, b: &Column) -> PolarsResult<Column> {
        match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            _ => remainder(a, b),
        }
    }
}

/// SQL's has the sign of the dividend, and Polars' that of the divisor. Decimals must have one scale.
fn remainder(a: &Column, b: &Column) -> PolarsResult<Column> {
    use polars_core::prelude::IntoColumn;
    use polars_core::prelude::arity::broadcast_binary_elementwise as each;
    let (Some(a), Some(b)) = (a.try_decimal(), b.try_decimal()) else {
        polars_bail!(InvalidOperation: "`%` needs longs or decimals")
    };
    let rest: polars_core::prelude::Int128Chunked =
        each(a.physical(), b.physical(), |a: Option<i128>, b: Option<i128>| a?.checked_rem(b?));
    Ok(rest.into_decimal_unchecked(PRECISION, a.scale()).into_column())
}

/// None unless it is an exact number.
fn scale(column: &Column) -> Option<usize> {
    match column.dtype() {
        DataType::Decimal(_, scale) => Some(*scale),
        other => other.is_integer().then_some(0),
    }
}
