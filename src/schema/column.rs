//! One pinned column and its options.

use std::fmt;
use std::str::FromStr;

use chrono::format::{Item, StrftimeItems};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::nearest;

#[derive(Debug, Clone)]
pub struct Column {
    pub name: String,
    pub pinned: Type,
    pub on_invalid: OnInvalid,
    /// Whether digits that the type cannot hold are rounded, half away from zero.
    pub round: bool,
    pub format: Option<TimeFormat>,
    pub load: bool,
    pub index: bool,
    /// Whether a change that leaves it null keeps the old value.
    pub keep: bool,
    /// Its place in the job, which is its place in a file without a header.
    pub position: usize,
}

impl Column {
    pub fn new(name: &str, pinned: Type) -> Self {
        Self {
            name: name.to_owned(),
            pinned,
            on_invalid: OnInvalid::Fail,
            round: false,
            format: None,
            load: true,
            index: true,
            keep: false,
            position: 0,
        }
    }

    /// Its name and type, without its rules for reading a source.
    pub fn plain(&self) -> Self {
        Self { load: self.load, index: self.index, ..Self::new(&self.name, self.pinned) }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    String,
    Long,
    Double,
    Boolean,
    Decimal {
        precision: u32,
        scale: u32,
        form: DecimalForm,
    },
    Timestamp,
    Date,
    /// An [`Op`]. Only `source.op` has this type.
    Op,
}

/// What a change does to its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Insert,
    Update,
    Delete,
}

impl Op {
    /// By the numbers that frames hold.
    pub const ALL: [Self; 3] = [Self::Insert, Self::Update, Self::Delete];

    pub fn parse(text: &str) -> Option<Self> {
        let is = |words: [&str; 2]| words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
        [(["I", "insert"], Self::Insert), (["U", "update"], Self::Update), (["D", "delete"], Self::Delete)]
            .into_iter()
            .find_map(|(words, op)| is(words).then_some(op))
    }
}

/// How Druid, which has no decimals, holds one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DecimalForm {
    Long,
    Double,
    String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnInvalid {
    Fail,
    Null,
}

/// How a source spells a time that it does not hold natively.
#[derive(Debug, Clone)]
pub enum TimeFormat {
    /// A count of units, each this many microseconds, since 1970.
    Epoch {
        unit_micros: i64,
    },
    Pattern {
        text: String,
        items: Vec<Item<'static>>,
    },
}

impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const NAMES: [&str; 7] = ["string", "long", "double", "boolean", "decimal(p,s)", "timestamp", "date"];
        match text.to_lowercase().replace(' ', "").as_str() {
            "string" => Ok(Self::String),
            "long" => Ok(Self::Long),
            "double" => Ok(Self::Double),
            "boolean" => Ok(Self::Boolean),
            "timestamp" => Ok(Self::Timestamp),
            "date" => Ok(Self::Date),
            name if name.starts_with("decimal") => decimal(name).ok_or_else(|| {
                format!("`{text}` needs a precision of 1 to 38 and a scale no greater, as in `decimal(12,2)`")
            }),
            name => {
                let meant = match name.split('(').next().unwrap_or(name) {
                    "int" | "integer" | "bigint" | "smallint" => "long",
                    "text" | "varchar" | "char" | "uuid" => "string",
                    "numeric" | "money" => "decimal(p,s)",
                    "float" | "real" => "double",
                    "datetime" => "timestamp",
                    _ => nearest(name, NAMES).unwrap_or_default(),
                };
                Err(format!("unknown type `{text}`; did you mean `{meant}`? The types are {}", NAMES.join(", ")))
            }
        }
    }
}

fn decimal(name: &str) -> Option<Type> {
    let (precision, scale) = name.strip_prefix("decimal(")?.strip_suffix(')')?.split_once(',')?;
    let (precision, scale) = (precision.parse().ok()?, scale.parse().ok()?);
    ((1..=38).contains(&precision) && scale <= precision).then_some(Type::Decimal {
        precision,
        scale,
        form: DecimalForm::Long,
    })
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale, .. } => write!(f, "decimal({precision},{scale})"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

impl FromStr for TimeFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "epoch_s" | "%s" => Ok(Self::Epoch { unit_micros: 1_000_000 }),
            "epoch_ms" => Ok(Self::Epoch { unit_micros: 1000 }),
            "epoch_us" => Ok(Self::Epoch { unit_micros: 1 }),
            // chrono skips a zone's name without applying it, which would shift the time silently.
            _ if text.contains("%Z") => {
                Err("`%Z` is ambiguous: use `%z` for an offset, or the job's `timezone`".to_owned())
            }
            // Elsewhere `%f` is a fraction, and for chrono a count of nanoseconds.
            _ if text.contains(".%f") => text.replace(".%f", "%.f").parse(),
            _ if text.contains("%f") => {
                Err("write a fraction of a second as `.%f`, or as `%3f` or `%6f` for so many digits".to_owned())
            }
            _ => match StrftimeItems::new(text).parse_to_owned() {
                Ok(items) if text.contains('%') => Ok(Self::Pattern { text: text.to_owned(), items }),
                _ => Err(format!(
                    "format `{text}` is not a pattern such as `%d-%b-%y`, nor epoch_s, epoch_ms or epoch_us"
                )),
            },
        }
    }
}
