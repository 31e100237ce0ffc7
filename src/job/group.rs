//! The `[group]` table of a job.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use sqlparser::ast::{DuplicateTreatment, Expr, FunctionArg, FunctionArgExpr, FunctionArguments};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;
use toml::Spanned;

use super::columns::{self, Options};
use super::toml_file::{Keyword, OneOrMore, TextOr, TomlFile};
use crate::error::Result;
use crate::interval::{Calendar, DAY_MILLIS, Granularity};
use crate::query::{QUOTIENT_SCALE, Query, check_size, natural_type};
use crate::schema::{Column, DecimalForm, Schema, Type};

#[derive(Clone)]
pub struct Group {
    /// Positions among the pinned columns.
    pub by: Vec<usize>,
    /// The length of a time bucket in milliseconds, unless it is the chunk.
    pub every: Option<i64>,
    pub metrics: Vec<Metric>,
    /// Gives each metric's argument for each row, from these pinned columns. None if only rows are counted.
    pub arguments: Option<(Query, Vec<usize>)>,
    /// The time, then `by`, then the metrics.
    pub schema: Schema,
}

#[derive(Clone)]
pub struct Metric {
    pub function: Function,
    /// Its position in the result of `arguments`, and its type. None for `count(*)`.
    pub argument: Option<(usize, Type)>,
    pub column: Column,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Function {
    Count,
    CountDistinct,
    Sum,
    Min,
    Max,
    Average,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupTable {
    #[schemars(with = "Option<OneOrMore>")]
    by: Option<Spanned<OneOrMore>>,
    #[schemars(with = "Option<String>")]
    every: Option<Spanned<String>>,
    #[serde(default)]
    #[schemars(with = "IndexMap<String, TextOr<MetricTable>>")]
    metrics: IndexMap<String, Spanned<TextOr<MetricTable>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MetricTable {
    sql: String,
    r#type: Option<String>,
    r#as: Option<Keyword<DecimalForm>>,
    round: Option<bool>,
}

impl Group {
    pub(super) fn new(
        file: &TomlFile,
        written: Spanned<GroupTable>,
        pinned: &Schema,
        calendar: Calendar,
    ) -> Result<Self> {
        let (span, written) = (written.span(), written.into_inner());
        let refuse = |why: String| file.error(span.clone(), why);
        let by = file.positions(written.by, |name| match pinned.position(name)? {
            time if pinned.is_time(time) => Err(format!("the time is grouped by `every`: take `{name}` out of `by`")),
            position => Ok(position),
        })?;
        let every = written.every.map(|every| {
            let millis = file.duration(every.get_ref(), every.span())?.as_millis() as i64;
            check_every(millis, pinned, calendar.granularity).map_err(|why| file.error(every.span(), why))
        });
        let (mut metrics, mut selected) = (Vec::new(), Vec::new());
        for (name, metric) in written.metrics {
            let span = metric.span();
            let metric = Metric::new(&name, metric.into_inner(), pinned, &mut selected);
            metrics.push(metric.map_err(|why| file.error(span, format!("metric `{name}`: {why}")))?);
        }
        if by.is_empty() && metrics.is_empty() {
            return Err(refuse("[group] needs `by`, or `metrics` such as { rows = \"count(*)\" }".to_owned()));
        }
        let arguments = (!selected.is_empty()).then(|| select(&selected, pinned)).transpose().map_err(refuse)?;
        let keys = pinned.time().into_iter().chain(by.iter().map(|&column| &pinned.columns[column])).map(Column::plain);
        let columns = keys.chain(metrics.iter().map(|metric| metric.column.clone())).collect();
        let schema = Schema::new(columns, pinned.zone, pinned.has_time);
        columns::check_names(&schema).map_err(|(_, why)| refuse(why))?;
        Ok(Self { by, every: every.transpose()?, metrics, arguments, schema })
    }
}

fn check_every(millis: i64, pinned: &Schema, granularity: Granularity) -> Result<i64, &'static str> {
    let period = granularity.period();
    let outer = if period.seconds > 0 { period.seconds * 1000 } else { DAY_MILLIS };
    match pinned.time() {
        None => Err("`every` needs a `time`"),
        Some(time) if time.pinned == Type::Date && millis != DAY_MILLIS => {
            Err("for a date, `every` can only be \"1d\"")
        }
        _ if millis == 0 || outer % millis != 0 => {
            Err("`every` must divide both the chunk and a day, so that no group spans two")
        }
        _ => Ok(millis),
    }
}

impl Metric {
    /// Adds its argument to `selected`, unless it is there.
    fn new(
        name: &str,
        written: TextOr<MetricTable>,
        pinned: &Schema,
        selected: &mut Vec<String>,
    ) -> Result<Self, String> {
        let written = match written {
            TextOr::Text(sql) => MetricTable { sql, ..MetricTable::default() },
            TextOr::Table(table) => table,
        };
        let (function, sql) = parse(&written.sql)?;
        let mut argument = None;
        if let Some(sql) = sql {
            let (query, _) = select(std::slice::from_ref(&sql), pinned)?;
            let data_type = &query.columns[0].1;
            let natural = natural_type(data_type).ok_or_else(|| format!("no type pins a {data_type}: cast it"))?;
            argument = Some((selected.iter().position(|other| *other == sql).unwrap_or(selected.len()), natural));
            selected.extend((!selected.contains(&sql)).then_some(sql));
        }
        let natural = match (function, argument.map(|(_, natural)| natural)) {
            (Function::Count | Function::CountDistinct, _) | (_, None) => Type::Long,
            (Function::Average, Some(Type::Long)) => Type::Double,
            (Function::Min | Function::Max, Some(natural))
            | (_, Some(natural @ (Type::Long | Type::Double | Type::Decimal { .. }))) => natural,
            (_, Some(other)) => return Err(format!("only numbers have a sum or an average, and this is a {other}")),
        };
        if written.r#type.is_none()
            && matches!(natural, Type::Decimal { scale, .. } if scale as usize >= QUOTIENT_SCALE)
        {
            return Err(
                "say how many places to keep, as in { sql = \"…\", type = \"decimal(18,4)\", round = true }".to_owned()
            );
        }
        let options = Options {
            r#type: written.r#type.unwrap_or_else(|| natural.to_string()),
            r#as: written.r#as,
            round: written.round,
            ..Options::default()
        };
        let mut column = columns::column(name, TextOr::Table(options))?;
        // An average is a quotient, which no scale holds exactly.
        column.round = written.round.unwrap_or(function == Function::Average);
        Ok(Self { function, argument, column })
    }
}

/// The function, and the SQL of its argument.
fn parse(sql: &str) -> Result<(Function, Option<String>), String> {
    const SHAPE: &str =
        "it must be one count, sum, min, max or avg, such as sum(price * quantity) or count(DISTINCT sku)";
    check_size(sql)?;
    let mut parser = Parser::new(&GenericDialect).try_with_sql(sql).map_err(|error| error.to_string())?;
    let Expr::Function(call) = parser.parse_expr().map_err(|error| error.to_string())? else {
        return Err(SHAPE.to_owned());
    };
    let FunctionArguments::List(list) = &call.args else { return Err(SHAPE.to_owned()) };
    let is_plain = call.over.is_none() && call.within_group.is_empty() && list.clauses.is_empty();
    let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
    let function = match (call.name.to_string().to_lowercase().as_str(), is_distinct) {
        _ if !is_plain || parser.peek_token().token != Token::EOF => return Err(SHAPE.to_owned()),
        ("count", false) => Function::Count,
        ("count", true) => Function::CountDistinct,
        ("sum", false) => Function::Sum,
        ("min", _) => Function::Min,
        ("max", _) => Function::Max,
        ("avg" | "average" | "mean", false) => Function::Average,
        _ => return Err(SHAPE.to_owned()),
    };
    let argument = match &list.args[..] {
        [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if function == Function::Count => None,
        [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] => Some(argument.to_string()),
        _ => return Err(SHAPE.to_owned()),
    };
    Ok(match &call.filter {
        Some(condition) => {
            (function, Some(format!("CASE WHEN {condition} THEN {} END", argument.as_deref().unwrap_or("1"))))
        }
        None => (function, argument),
    })
}

/// A query of these expressions, and the pinned columns that it may use.
fn select(expressions: &[String], pinned: &Schema) -> Result<(Query, Vec<usize>), String> {
    let list: Vec<String> =
        expressions.iter().enumerate().map(|(number, sql)| format!("{sql} AS __{number}")).collect();
    let sql = format!("SELECT {} FROM rows", list.join(", "));
    let query = |used: &[usize]| {
        let columns: Vec<Column> = used.iter().map(|&column| pinned.columns[column].clone()).collect();
        Query::new(&sql, &[("rows", &columns)], pinned.zone)
    };
    // With every column there, a misspelt one gets the fuller message.
    let mut used: Vec<usize> = (0..pinned.columns.len()).collect();
    if query(&used)?.splittable.is_empty() {
        return Err("its argument must depend on one row alone".to_owned());
    }
    used.retain(|&column| {
        expressions.iter().any(|sql| sql.contains(&pinned.columns[column].name.replace('"', "\"\"")))
    });
    used.extend(used.is_empty().then_some(0));
    Ok((query(&used)?, used))
}
