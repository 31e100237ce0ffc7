//! Rewrites a query wherever Polars would give another answer than SQL does, and refuses what cannot be rewritten.

use std::ops::ControlFlow;

use itertools::Itertools;
use sqlparser::ast::{
    BinaryOperator, CastKind, DataType, ExactNumberInfo, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, JoinConstraint, JoinOperator, Select, Statement, TableFactor, TableWithJoins, Value, VisitMut,
    VisitorMut, WindowType,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use super::exact::{Operation, PRECISION};

/// `is_zoned` says that timestamps carry a zone other than UTC.
pub fn rewrite(statement: &mut Statement, is_zoned: bool) -> Result<(), String> {
    statement.visit(&mut Rewriter { is_zoned }).break_value().map_or(Ok(()), Err)
}

struct Rewriter {
    is_zoned: bool,
}

impl VisitorMut for Rewriter {
    type Break = String;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<String> {
        select.from.iter().try_for_each(check_joins)
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<String> {
        if let TableFactor::NestedJoin { table_with_joins, .. } = table {
            check_joins(table_with_joins)
        } else {
            ControlFlow::Continue(())
        }
    }

    fn post_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<String> {
        match self.replacement(expression) {
            Ok(None) => {}
            Ok(Some(sql)) => match Parser::new(&GenericDialect)
                .with_recursion_limit(500)
                .try_with_sql(&sql)
                .and_then(|mut parser| parser.parse_expr())
            {
                Ok(rewritten) => *expression = rewritten,
                Err(error) => return ControlFlow::Break(error.to_string()),
            },
            Err(why) => return ControlFlow::Break(why),
        }
        ControlFlow::Continue(())
    }
}

impl Rewriter {
    /// The SQL to put in an expression's place. Its parts are rewritten already.
    fn replacement(&self, expression: &Expr) -> Result<Option<String>, String> {
        use BinaryOperator::*;
        let is_interval = |side: &Expr| matches!(side, Expr::Interval(_));
        // Polars reads a plain string in the zone of what it is compared with, and a typed one in UTC.
        let untyped = |side: &Expr| match side {
            Expr::TypedString(typed) if self.is_zoned => typed.value.to_string(),
            other => other.to_string(),
        };
        Ok(Some(match expression {
            Expr::Value(value) => match &value.value {
                Value::Number(digits, _)
                    if !digits.contains(['e', 'E'])
                        && let Some((_, fraction)) = digits.split_once('.') =>
                {
                    format!("CAST('{digits}' AS DECIMAL({PRECISION}, {}))", fraction.len())
                }
                _ => return Ok(None),
            },
            Expr::BinaryOp { left, op, right } if !is_interval(left) && !is_interval(right) => match op {
                Plus => format!("{}({left}, {right})", Operation::Add.name()),
                Minus => format!("{}({left}, {right})", Operation::Subtract.name()),
                Multiply => format!("{}({left}, {right})", Operation::Multiply.name()),
                Divide => format!("{}({left}, {right})", Operation::Divide.name()),
                Modulo => format!("{}({left}, {right})", Operation::Remainder.name()),
                Eq | NotEq | Lt | LtEq | Gt | GtEq if self.is_zoned => {
                    format!("{} {op} {}", untyped(left), untyped(right))
                }
                DuckIntegerDivide | MyIntegerDivide => return Err(WHOLE_QUOTIENT.to_owned()),
                _ => return Ok(None),
            },
            Expr::Between { expr, negated, low, high } if self.is_zoned => {
                format!(
                    "({}({expr} >= {} AND {expr} <= {}))",
                    if *negated { "NOT " } else { "" },
                    untyped(low),
                    untyped(high)
                )
            }
            // Polars cannot look for decimals of one scale among those of another.
            Expr::InList { expr, list, negated } if list.iter().any(|one| one.to_string().contains("DECIMAL")) => {
                format!(
                    "({}({}))",
                    if *negated { "NOT " } else { "" },
                    list.iter().map(|one| format!("{expr} = {one}")).join(" OR ")
                )
            }
            Expr::Cast { expr, data_type, kind, .. } if !matches!(**expr, Expr::Value(_)) => {
                let cast = if *kind == CastKind::TryCast { "TRY_CAST" } else { "CAST" };
                match (data_type, places(data_type)) {
                    (DataType::Date, _) => format!("{cast}({}({expr}) AS DATE)", Operation::WallClock.name()),
                    (DataType::Decimal(ExactNumberInfo::None) | DataType::Numeric(ExactNumberInfo::None), _) => {
                        return Err("a cast to a decimal needs its precision and scale, as in DECIMAL(12,2)".to_owned());
                    }
                    (_, Some(places)) => {
                        format!("{cast}({}({expr}, {places}) AS {data_type})", Operation::Round.name())
                    }
                    _ => return Ok(None),
                }
            }
            Expr::Function(function) => return call(function),
            _ => return Ok(None),
        }))
    }
}

const WHOLE_QUOTIENT: &str = "Polars rounds a whole quotient down, and SQL towards zero: write (a - a % b) / b";

fn call(function: &Function) -> Result<Option<String>, String> {
    let FunctionArguments::List(list) = &function.args else { return Ok(None) };
    let argument = |argument: &FunctionArg| {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(sql)) = argument { Some(sql.to_string()) } else { None }
    };
    let (name, arguments) =
        (function.name.to_string().to_lowercase(), Vec::from_iter(list.args.iter().filter_map(argument)));
    let is_running = function
        .over
        .as_ref()
        .is_some_and(|over| !matches!(over, WindowType::WindowSpec(window) if window.order_by.is_empty()));
    if is_running && !["row_number", "rank", "dense_rank", "lag", "lead"].contains(&name.as_str()) {
        return Err(format!(
            "Polars does not compute `{name}` over an ordered window as SQL does: do that in the source's query"
        ));
    }
    Ok(Some(match (name.as_str(), &arguments[..]) {
        ("sum", [summed]) => {
            function.to_string().replacen(&format!("{summed})"), &format!("{}({summed}))", Operation::Widen.name()), 1)
        }
        ("round", [value]) => format!("{}({value}, 0)", Operation::Round.name()),
        ("round", [value, places]) => format!("{}({value}, {places})", Operation::Round.name()),
        ("mod", [a, b]) => format!("{}({a}, {b})", Operation::Remainder.name()),
        ("pow" | "power", [base, exponent]) => format!("pow(CAST({base} AS DOUBLE), CAST({exponent} AS DOUBLE))"),
        ("date", [value]) => format!("CAST({}({value}) AS DATE)", Operation::WallClock.name()),
        ("div", _) => return Err(WHOLE_QUOTIENT.to_owned()),
        _ => return Ok(None),
    }))
}

/// The decimal places of an exact type of number.
fn places(data_type: &DataType) -> Option<i64> {
    match data_type {
        DataType::Decimal(size) | DataType::Numeric(size) | DataType::Dec(size) => {
            Some(if let ExactNumberInfo::PrecisionAndScale(_, scale) = size { *scale } else { 0 })
        }
        other => {
            Some(other.to_string()).filter(|name| name.contains("INT") && !name.starts_with("INTERVAL")).map(|_| 0)
        }
    }
}

/// With any other condition, Polars makes an inner join of it, and so drops the rows that do not match.
fn check_joins(tables: &TableWithJoins) -> ControlFlow<String> {
    use JoinOperator::*;
    tables.joins.iter().try_for_each(|join| match &join.join_operator {
        Left(on) | LeftOuter(on) | Right(on) | RightOuter(on) | FullOuter(on) | Semi(on) | LeftSemi(on)
        | RightSemi(on) | Anti(on) | LeftAnti(on) | RightAnti(on)
            if matches!(on, JoinConstraint::On(condition) if !is_equijoin(condition)) =>
        {
            ControlFlow::Break(
                "an outer join may only ask for columns of its two sides to be equal, as in a.sku = b.sku: \
                 filter or derive the rest in a subquery first"
                    .to_owned(),
            )
        }
        _ => ControlFlow::Continue(()),
    })
}

fn is_equijoin(condition: &Expr) -> bool {
    match condition {
        Expr::Nested(inner) => is_equijoin(inner),
        Expr::BinaryOp { left, op: BinaryOperator::And, right } => is_equijoin(left) && is_equijoin(right),
        Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
            matches!((&**left, &**right), (Expr::CompoundIdentifier(a), Expr::CompoundIdentifier(b)) if a[0] != b[0])
        }
        _ => false,
    }
}
