//! The `[columns]` table of a job.

use std::collections::{HashMap, HashSet};

use chrono_tz::Tz;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::toml_file::{Keyword, TextOr, TomlFile};
use crate::error::{Result, nearest};
use crate::schema::{Column, DecimalForm, OnInvalid, Schema, Type};

/// Druid's own limit for SQL-based ingestion.
const MAX_COLUMNS: usize = 2000;

pub type Columns = IndexMap<String, Spanned<TextOr<Options>>>;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub r#type: String,
    pub r#as: Option<Keyword<DecimalForm>>,
    pub on_invalid: Option<Keyword<OnInvalid>>,
    pub round: Option<bool>,
    pub format: Option<String>,
    pub load: Option<bool>,
    pub index: Option<bool>,
    pub keep: Option<bool>,
}

/// With no `time`, the rows have none.
pub fn schema(file: &TomlFile, written: Columns, time: Option<&Spanned<String>>, zone: Tz) -> Result<Schema> {
    if let Some(time) = time.filter(|time| !written.contains_key(time.get_ref())) {
        let meant = nearest(time.get_ref(), written.keys().map(String::as_str)).unwrap_or_default();
        return Err(file.error(time.span(), format!("`{time}` is not in [columns]; did you mean `{meant}`?")));
    }
    if !(1..=MAX_COLUMNS).contains(&written.len()) {
        return Err(
            file.error(0..0, format!("a job pins from 1 to {MAX_COLUMNS} columns, and this has {}", written.len()))
        );
    }
    let is_time = |name: &String| time.is_some_and(|time| time.get_ref() == name);
    let (first, rest): (Vec<_>, Vec<_>) = written.into_iter().enumerate().partition(|(_, (name, _))| is_time(name));
    let (mut columns, mut spans) = (Vec::new(), Vec::new());
    for (position, (name, options)) in first.into_iter().chain(rest) {
        let span = options.span();
        let refuse = |why: String| file.error(span.clone(), format!("column `{name}`: {why}"));
        let column = Column { position, ..column(&name, options.into_inner()).map_err(refuse)? };
        if is_time(&name) {
            check_time(&column).map_err(|why| refuse(why.to_owned()))?;
        }
        columns.push(column);
        spans.push(span);
    }
    let schema = Schema::new(columns, zone, time.is_some());
    check_names(&schema).map_err(|(column, why)| file.error(spans[column].clone(), why))?;
    Ok(schema)
}

/// An error has the position of the column at fault.
pub fn check_names(schema: &Schema) -> Result<(), (usize, String)> {
    let (mut names, mut owners) = (HashSet::new(), HashMap::new());
    for (position, column @ Column { name, .. }) in schema.columns.iter().enumerate() {
        let refuse = |why: &str| Err((position, format!("column `{name}`: {why}")));
        if !names.insert(name) {
            return refuse("another has the same name: rename one");
        }
        if schema.is_time(position) {
            continue;
        }
        check_name(name).or_else(refuse)?;
        let field = column.field().name;
        if let Some(owner) = owners.insert(field.clone(), name) {
            return refuse(&format!("it and `{owner}` would both be stored as `{field}`: rename one in a query"));
        }
    }
    Ok(())
}

pub fn column(name: &str, written: TextOr<Options>) -> Result<Column, String> {
    let options = match written {
        TextOr::Text(r#type) => Options { r#type, ..Options::default() },
        TextOr::Table(options) => options,
    };
    let mut column = Column::new(name, options.r#type.parse()?);
    match (&mut column.pinned, options.r#as) {
        (Type::Decimal { form, .. }, Some(Keyword(chosen))) => *form = chosen,
        (_, Some(_)) => return Err("`as` is only for decimals".to_owned()),
        (_, None) => {}
    }
    if options.round.is_some() && !matches!(column.pinned, Type::Decimal { .. } | Type::Double) {
        return Err("`round` is only for decimals and doubles".to_owned());
    }
    if options.format.is_some() && !matches!(column.pinned, Type::Timestamp | Type::Date) {
        return Err("`format` is only for timestamps and dates".to_owned());
    }
    column.format = options.format.map(|format| format.parse()).transpose()?;
    column.on_invalid = options.on_invalid.map_or(column.on_invalid, |keyword| keyword.0);
    column.round = options.round.unwrap_or(column.round);
    column.load = options.load.unwrap_or(column.load);
    column.keep = options.keep.unwrap_or(column.keep);
    column.index = options.index.unwrap_or(column.index);
    Ok(column)
}

fn check_time(column: &Column) -> Result<(), &'static str> {
    if !matches!(column.pinned, Type::Timestamp | Type::Date) {
        return Err("the time column must be a timestamp or a date; for a number, add a `format` such as epoch_ms");
    }
    if column.on_invalid == OnInvalid::Null || !column.load || column.keep {
        return Err("every row needs its time, so it cannot have `on_invalid = \"null\"`, `load = false` or `keep`");
    }
    Ok(())
}

/// A segment lists its columns with no escaping, beside two files of its own.
fn check_name(name: &str) -> Result<(), &'static str> {
    if name.starts_with("__") || ["index.drd", "metadata.drd"].contains(&name) {
        return Err("this name is reserved, as are all that start with `__`: rename it in a query");
    }
    if name.is_empty() || name.trim() != name || name.contains(|c: char| c == ',' || c.is_control()) {
        return Err("a name cannot be empty, or have a comma, a line break or outer spaces: rename it in a query");
    }
    Ok(())
}
