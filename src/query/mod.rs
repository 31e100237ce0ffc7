//! Queries in Polars SQL, checked against pinned columns before any row is read.

mod exact;
mod rewrite;
mod rowwise;

use std::sync::Arc;

use chrono_tz::Tz;
use polars_core::prelude::{Column as Values, DataFrame, DataType, IntoColumn, PolarsError, TimeUnit, TimeZone};
use polars_lazy::prelude::{IntoLazy, LazyFrame};
use polars_plan::prelude::{AExpr, Node};
use polars_sql::SQLContext;
use sqlparser::ast::Statement;
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::error::{Error, Result, excerpt};
use crate::schema::{Column, DecimalForm, Type};

pub use exact::QUOTIENT_SCALE;

const MAX_QUERY_BYTES: usize = 64 << 10;
/// Polars plans by recursion, and a sum of a thousand terms is a thousand deep.
const MAX_CHAINED_TOKENS: usize = 4000;

#[derive(Debug, Clone)]
pub struct Query {
    sql: String,
    tables: Vec<String>,
    zone: Tz,
    /// The result's columns, in order.
    pub columns: Vec<(String, DataType)>,
    /// The tables that may be given in pieces, one at a time, for the pieces' results to make up the whole.
    pub splittable: Vec<usize>,
}

impl Query {
    /// An error says what is wrong with the SQL.
    pub fn new(sql: &str, tables: &[(&str, &[Column])], zone: Tz) -> Result<Self, String> {
        check_size(sql)?;
        let mut statements = Parser::parse_sql(&GenericDialect, sql).map_err(|error| error.to_string())?;
        let [statement @ Statement::Query(_)] = &mut statements[..] else {
            return Err("it must be one SELECT".to_owned());
        };
        rewrite::rewrite(statement, zone != Tz::UTC)?;
        let names = tables.iter().map(|(name, _)| (*name).to_owned()).collect();
        let mut query =
            Self { sql: statement.to_string(), tables: names, zone, columns: Vec::new(), splittable: Vec::new() };

        let blanks = |rows: &dyn Fn(usize) -> usize| {
            tables.iter().enumerate().map(|(at, (_, columns))| blank(columns, rows(at))).collect()
        };
        let result = query.plan(blanks(&|_| 0)).and_then(LazyFrame::collect).map_err(reason)?;
        query.columns =
            result.columns().iter().map(|column| (column.name().to_string(), column.dtype().clone())).collect();
        let plan = query.plan(blanks(&|_| 0)).and_then(LazyFrame::to_alp).map_err(reason)?;
        let is_cast_to_time =
            |node| matches!(plan.expr_arena.get(Node(node)), AExpr::Cast { dtype: DataType::Datetime(..), .. });
        if zone != Tz::UTC && (0..plan.expr_arena.len()).any(is_cast_to_time) {
            return Err(format!(
                "Polars would make a timestamp in UTC and not in {zone}: compare a timestamp with a plain string, or cast it to a date"
            ));
        }
        // The table in question is marked by being the only one with rows.
        let splits = |&table: &usize| {
            let plan = query.plan(blanks(&|at| 2 * usize::from(at == table))).and_then(LazyFrame::to_alp);
            plan.is_ok_and(|plan| rowwise::is_rowwise(&plan, plan.lp_top))
        };
        query.splittable = (0..tables.len()).filter(splits).collect();
        Ok(query)
    }

    /// Takes a frame for each table, in order.
    pub fn run(&self, frames: Vec<DataFrame>) -> Result<DataFrame> {
        self.plan(frames).and_then(LazyFrame::collect).map_err(|error| Error::data(reason(error)))
    }

    fn plan(&self, frames: Vec<DataFrame>) -> Result<LazyFrame, PolarsError> {
        let mut context = SQLContext::new().with_function_registry(Arc::new(exact::Functions));
        for (name, frame) in self.tables.iter().zip(frames) {
            let columns = frame.columns().iter().map(|column| self.in_zone(column)).collect::<Result<_, _>>()?;
            context.register(name, DataFrame::new(frame.height(), columns)?.lazy());
        }
        context.execute(&self.sql)
    }

    /// So that a timestamp's day and hour are those of the job's zone.
    fn in_zone(&self, column: &Values) -> Result<Values, PolarsError> {
        let Some(times) = column.try_datetime().filter(|_| self.zone != Tz::UTC) else { return Ok(column.clone()) };
        let zone = TimeZone::opt_try_new(Some(self.zone.name()))?;
        Ok(times.physical().clone().into_datetime(TimeUnit::Microseconds, zone).into_column())
    }
}

/// To be called before SQL is parsed. Parsing limits brackets, but not a chain of operators.
pub fn check_size(sql: &str) -> Result<(), String> {
    if sql.len() > MAX_QUERY_BYTES {
        return Err(format!("it is longer than {MAX_QUERY_BYTES} bytes"));
    }
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize().map_err(|error| error.to_string())?;
    let is_term = |token: &&Token| !matches!(token, Token::Whitespace(_));
    match tokens
        .split(|token| *token == Token::Comma)
        .any(|run| run.iter().filter(is_term).count() > MAX_CHAINED_TOKENS)
    {
        true => Err(format!("it nests too deeply: over {MAX_CHAINED_TOKENS} words and signs stand between two commas")),
        false => Ok(()),
    }
}

/// A frame of these columns in which everything is null.
pub fn blank(columns: &[Column], rows: usize) -> DataFrame {
    let nulls = |column: &Column| Values::full_null(column.name.as_str().into(), rows, &data_type(column.pinned));
    DataFrame::new(rows, columns.iter().map(nulls).collect()).expect("columns have their own names")
}

fn data_type(pinned: Type) -> DataType {
    match pinned {
        Type::String => DataType::String,
        Type::Long | Type::Op => DataType::Int64,
        Type::Double => DataType::Float64,
        Type::Boolean => DataType::Boolean,
        Type::Decimal { precision, scale, .. } => DataType::Decimal(precision as usize, scale as usize),
        Type::Timestamp => DataType::Datetime(TimeUnit::Microseconds, None),
        Type::Date => DataType::Date,
    }
}

/// The pinned type that holds every value of a Polars type.
pub fn natural_type(data_type: &DataType) -> Option<Type> {
    Some(match data_type {
        DataType::String | DataType::Null => Type::String,
        DataType::Boolean => Type::Boolean,
        DataType::Decimal(_, scale) => Type::Decimal { precision: 38, scale: *scale as u32, form: DecimalForm::Long },
        DataType::Datetime(..) => Type::Timestamp,
        DataType::Date => Type::Date,
        DataType::Float32 | DataType::Float64 => Type::Double,
        integer if integer.is_integer() && *integer != DataType::Int128 => Type::Long,
        _ => return None,
    })
}

/// Polars follows its message with the whole plan.
fn reason(error: PolarsError) -> String {
    excerpt(error.to_string().split("\n\n").next().unwrap_or_default().trim(), 600)
}
