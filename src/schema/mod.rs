//! Pinned columns, and the fields that hold them in staged files and in Druid.

mod column;

use serde::{Deserialize, Serialize};

pub use column::{Column, DecimalForm, OnInvalid, TimeFormat, Type};

pub const TIME_FIELD: &str = "__time";

/// A job's columns. The time column is first; the others keep the job's order.
#[derive(Debug, Clone)]
pub struct Schema {
    pub columns: Vec<Column>,
    pub zone: chrono_tz::Tz,
}

/// The only three types that every Druid release reads alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Long,
    Double,
    String,
}

/// A column of a staged file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: Kind,
    /// Whether Druid is told of it.
    pub loaded: bool,
    /// Whether Druid keeps a bitmap index for it.
    pub indexed: bool,
}

impl Schema {
    pub fn time(&self) -> &Column {
        &self.columns[0]
    }

    /// The field that holds a column in the form Druid wants.
    pub fn field(&self, column: usize) -> Field {
        let Column { name, pinned, load, index, .. } = &self.columns[column];
        let (name, kind) = match pinned {
            _ if column == 0 => (TIME_FIELD.to_owned(), Kind::Long),
            Type::String | Type::Decimal { form: DecimalForm::String, .. } => (name.clone(), Kind::String),
            Type::Double | Type::Decimal { form: DecimalForm::Double, .. } => (name.clone(), Kind::Double),
            Type::Decimal { scale, form: DecimalForm::Long, .. } => (format!("{name}_e{scale}"), Kind::Long),
            Type::Long | Type::Boolean | Type::Timestamp | Type::Date => (name.clone(), Kind::Long),
        };
        Field { name, kind, loaded: *load, indexed: *index && kind == Kind::String }
    }

    /// For a timestamp, the field that keeps the microseconds past Druid's millisecond. Null stands for none.
    pub fn micros_field(&self, column: usize) -> Option<Field> {
        let Column { name, pinned, .. } = &self.columns[column];
        let field = || Field { name: format!("__micros_{name}"), kind: Kind::Long, loaded: false, indexed: false };
        (*pinned == Type::Timestamp).then(field)
    }

    /// Every field of a staged file, `__time` first.
    pub fn fields(&self) -> Vec<Field> {
        (0..self.columns.len())
            .flat_map(|column| [Some(self.field(column)), self.micros_field(column)])
            .flatten()
            .collect()
    }
}

/// The fields that become Druid's dimensions.
pub fn dimensions(fields: &[Field]) -> impl Iterator<Item = &Field> {
    fields.iter().filter(|field| field.loaded && field.name != TIME_FIELD)
}
