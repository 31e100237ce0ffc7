//! Pinned columns, and the fields that hold them in staged files and in Druid.

mod column;

use chrono_tz::Tz;
use serde::{Deserialize, Serialize};

pub use column::{Column, DecimalForm, OnInvalid, Op, TimeFormat, Type};

use crate::error::nearest;

pub const TIME_FIELD: &str = "__time";
/// Names the file that a row came from, so that a file which arrives late still takes its place in the order.
pub const FILE_FIELD: &str = "__file";

/// A job's columns. The time column, if there is one, is first; the others keep the job's order.
#[derive(Debug, Clone)]
pub struct Schema {
    pub columns: Vec<Column>,
    pub zone: Tz,
    pub has_time: bool,
    fields: Vec<Field>,
}

/// The only three types that every Druid release reads alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Long,
    Double,
    String,
}

/// A column of a staged file.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub kind: Kind,
    /// Whether the target has it.
    pub loaded: bool,
    /// Whether Druid keeps a bitmap index for it.
    pub indexed: bool,
}

/// A table or a view of a target, as SQL clients see it.
pub struct Relation {
    /// In PostgreSQL, its database.
    pub catalog: Option<String>,
    pub schema: String,
    pub name: String,
    /// Each with its SQL type. There are none until something is loaded.
    pub columns: Vec<(String, String)>,
}

impl Schema {
    pub fn new(columns: Vec<Column>, zone: Tz, has_time: bool) -> Self {
        let stand_in = (!has_time).then(|| Column::new(TIME_FIELD, Type::Long).field());
        let own = columns.iter().flat_map(|column| [Some(column.field()), column.micros_field()]).flatten();
        let mut fields: Vec<Field> = stand_in.into_iter().chain(own).collect();
        fields[0].name = TIME_FIELD.to_owned();
        Self { columns, zone, has_time, fields }
    }

    pub fn timeless(columns: Vec<Column>, zone: Tz) -> Self {
        Self::new(columns, zone, false)
    }

    /// Adds [`FILE_FIELD`] as the last field.
    pub fn tracking_files(mut self) -> Self {
        self.fields.push(Field { name: FILE_FIELD.to_owned(), kind: Kind::String, loaded: false, indexed: false });
        self
    }

    /// For a target that holds timestamps whole, so that a change of a microsecond is published and verified.
    pub fn loading_micros(mut self) -> Self {
        for column in 0..self.columns.len() {
            let fields = self.fields_of(column);
            self.fields[fields].iter_mut().for_each(|field| field.loaded = self.columns[column].load);
        }
        self
    }

    pub fn tracks_files(&self) -> bool {
        self.fields.last().is_some_and(|field| field.name == FILE_FIELD)
    }

    /// The positions of the fields that hold a column.
    pub fn fields_of(&self, column: usize) -> std::ops::Range<usize> {
        let width = |column: &Column| 1 + usize::from(column.pinned == Type::Timestamp);
        let start = usize::from(!self.has_time) + self.columns[..column].iter().map(width).sum::<usize>();
        start..start + width(&self.columns[column])
    }

    pub fn time(&self) -> Option<&Column> {
        self.columns.first().filter(|_| self.has_time)
    }

    pub fn is_time(&self, column: usize) -> bool {
        self.has_time && column == 0
    }

    pub fn time_format(&self) -> Option<&TimeFormat> {
        self.time()?.format.as_ref()
    }

    /// The zone in which a date of this column begins.
    pub fn zone_of(&self, column: usize) -> Tz {
        if self.is_time(column) { self.zone } else { Tz::UTC }
    }

    /// The position of a column, or why there is none.
    pub fn position(&self, name: &str) -> Result<usize, String> {
        self.columns.iter().position(|column| column.name == name).ok_or_else(|| {
            let meant = nearest(name, self.columns.iter().map(|column| column.name.as_str())).unwrap_or_default();
            format!("`{name}` is not among the columns; did you mean `{meant}`?")
        })
    }

    /// Every field of a staged file, `__time` first.
    pub fn fields(&self) -> &[Field] {
        &self.fields
    }
}

impl Column {
    /// The field that holds this column in the form Druid wants.
    pub fn field(&self) -> Field {
        let name = self.name.clone();
        let (name, kind) = match self.pinned {
            Type::String | Type::Decimal { form: DecimalForm::String, .. } => (name, Kind::String),
            Type::Double | Type::Decimal { form: DecimalForm::Double, .. } => (name, Kind::Double),
            Type::Decimal { scale, form: DecimalForm::Long, .. } => (format!("{name}_e{scale}"), Kind::Long),
            Type::Long | Type::Boolean | Type::Timestamp | Type::Date | Type::Op => (name, Kind::Long),
        };
        Field { name, kind, loaded: self.load, indexed: self.index && kind == Kind::String }
    }

    /// For a timestamp, the field that keeps the microseconds past Druid's millisecond. Null stands for none.
    fn micros_field(&self) -> Option<Field> {
        let field =
            || Field { name: format!("__micros_{}", self.name), kind: Kind::Long, loaded: false, indexed: false };
        (self.pinned == Type::Timestamp).then(field)
    }
}

/// The fields that become Druid's dimensions.
pub fn dimensions(fields: &[Field]) -> impl Iterator<Item = &Field> {
    fields.iter().filter(|field| field.loaded && field.name != TIME_FIELD)
}

/// A name as standard SQL writes it.
pub fn quote(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
