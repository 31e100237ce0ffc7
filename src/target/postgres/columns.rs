//! How a job's columns lie in a table, and how its time is written in SQL.

use itertools::Itertools;

use super::catalog::{Declared, Described, Kind};
use crate::error::{Error, Result, nearest};
use crate::interval::{Interval, iso};
use crate::schema::{Column, Schema, Type, quote};
use crate::transform::{Scalar, day_of};

pub struct Layout<'a> {
    pub schema: &'a Schema,
    /// Those that are loaded, in the job's order.
    pub columns: Vec<Native<'a>>,
}

pub struct Native<'a> {
    pub column: &'a Column,
    /// In the schema.
    pub position: usize,
    pub encoding: Encoding,
    /// Whether the table lacks it so far.
    pub is_new: bool,
}

#[derive(Clone, Copy)]
pub enum Encoding {
    Text { most_characters: Option<usize> },
    Integer { bytes: usize },
    Numeric { scale: u32 },
    Double,
    Boolean,
    Date,
    Timestamp,
}

impl<'a> Layout<'a> {
    /// Refuses a table that could not hold the columns exactly.
    pub fn new(schema: &'a Schema, table: &Described) -> Result<Self> {
        let name = table.quoted();
        let native = |(position, column): (usize, &'a Column)| {
            let (sql_type, own) = sql_type(column.pinned);
            let encoding = match table.column(&column.name) {
                Some(declared) => encoding(column.pinned, declared, schema).ok_or_else(|| {
                    let kind = if declared.is_generated { "generated " } else { "" };
                    let (shown, quoted) = (&declared.shown, quote(&column.name));
                    Error::usage(format!(
                        "column `{}` of {name} is a {kind}{shown}, which cannot hold the job's {}",
                        column.name, column.pinned
                    ))
                    .note(format!("Pin what the table has, or run: ALTER TABLE {name} ALTER {quoted} TYPE {sql_type}"))
                })?,
                None if table.kind == Kind::Plain => {
                    let meant =
                        nearest(&column.name, table.columns.iter().map(|own| own.name.as_str())).unwrap_or_default();
                    return Err(Error::usage(format!(
                        "{name} has no column `{}`; did you mean `{meant}`?",
                        column.name
                    ))
                    .note(format!(
                        "Set `load = false` on it, or run: ALTER TABLE {name} ADD {} {sql_type}",
                        quote(&column.name)
                    )));
                }
                None => own,
            };
            Ok(Native { column, position, encoding, is_new: table.column(&column.name).is_none() })
        };
        let loaded = schema.columns.iter().enumerate().filter(|(_, column)| column.load);
        let columns: Vec<Native> = loaded.map(native).collect::<Result<_>>()?;
        let is_unfilled = |own: &&Declared| own.is_required && columns.iter().all(|one| one.column.name != own.name);
        match table.columns.iter().find(is_unfilled) {
            Some(own) => Err(Error::usage(format!(
                "column `{}` of {name} is NOT NULL, and the job has no value for it",
                own.name
            ))
            .note("Add it to [columns], or give it a default.")),
            None => Ok(Self { schema, columns }),
        }
    }

    /// Of the columns that the table lacks.
    pub fn definitions(&self) -> Vec<String> {
        let define = |Native { column, position, .. }: &Native| {
            let required = if self.schema.is_time(*position) { " NOT NULL" } else { "" };
            format!("{} {}{required}", quote(&column.name), sql_type(column.pinned).0)
        };
        self.columns.iter().filter(|native| native.is_new).map(define).collect()
    }

    pub fn time(&self) -> Option<String> {
        self.schema.time().map(|column| quote(&column.name))
    }

    pub fn has_dates(&self) -> bool {
        self.schema.time().is_some_and(|column| column.pinned == Type::Date)
    }

    /// The least value of the time column that is no earlier than an instant. None if that is an end of all time.
    pub fn bound(&self, instant: i64) -> Option<String> {
        (Interval::ALL.start < instant && instant < Interval::ALL.end).then(|| match self.has_dates() {
            true => Scalar::Date(day_of(instant - 1, self.schema.zone) + 1).to_string(),
            false => iso(instant),
        })
    }

    /// A condition that holds for the rows of these intervals.
    pub fn within(&self, intervals: &[Interval]) -> String {
        let range = |span: Interval| {
            let side = |(operator, instant)| Some(format!("{} {operator} '{}'", self.time()?, self.bound(instant)?));
            let sides: Vec<String> = [(">=", span.start), ("<", span.end)].into_iter().filter_map(side).collect();
            if sides.is_empty() { "true".to_owned() } else { format!("({})", sides.join(" AND ")) }
        };
        Interval::union(intervals.iter().copied()).into_iter().map(range).join(" OR ")
    }
}

/// What segmill makes for a pinned type.
fn sql_type(pinned: Type) -> (String, Encoding) {
    let (name, encoding) = match pinned {
        Type::String => ("text", Encoding::Text { most_characters: None }),
        Type::Long | Type::Op => ("bigint", Encoding::Integer { bytes: 8 }),
        Type::Double => ("double precision", Encoding::Double),
        Type::Boolean => ("boolean", Encoding::Boolean),
        Type::Timestamp => ("timestamptz", Encoding::Timestamp),
        Type::Date => ("date", Encoding::Date),
        Type::Decimal { precision, scale, .. } => {
            return (format!("numeric({precision},{scale})"), Encoding::Numeric { scale });
        }
    };
    (name.to_owned(), encoding)
}

/// None if PostgreSQL would round or reinterpret some value. No type pins a short integer or string, so those are
/// checked value by value.
fn encoding(pinned: Type, declared: &Declared, schema: &Schema) -> Option<Encoding> {
    // A length or precision is stored with four added.
    let size = u32::try_from(declared.modifier - 4).ok();
    let (digits, places) = size.map_or((u32::MAX, u32::MAX / 2), |size| (size >> 16, size & 0x7ff));
    let keeps_micros = [-1, 6].contains(&declared.modifier);
    Some(match (pinned, declared.base.as_str()) {
        _ if declared.is_generated => return None,
        (Type::String, "text" | "varchar") => Encoding::Text { most_characters: size.map(|size| size as usize) },
        (Type::Long, "int2") => Encoding::Integer { bytes: 2 },
        (Type::Long, "int4") => Encoding::Integer { bytes: 4 },
        (Type::Long, "numeric") if places < digits => Encoding::Numeric { scale: 0 },
        (Type::Decimal { precision, scale, .. }, "numeric")
            if places >= scale && digits.checked_sub(places)? >= precision - scale =>
        {
            Encoding::Numeric { scale }
        }
        (Type::Timestamp, "timestamptz") if keeps_micros => Encoding::Timestamp,
        (Type::Timestamp, "timestamp") if keeps_micros && schema.zone == chrono_tz::UTC => Encoding::Timestamp,
        (Type::Long, "int8") | (Type::Double, "float8") | (Type::Boolean, "bool") | (Type::Date, "date") => {
            sql_type(pinned).1
        }
        _ => return None,
    })
}
