//! Edits a dataset so that all an analyst has set stays.
//!
//! Superset's own refresh resets flags and erases calculated columns, so columns are put one by one. A list that is put
//! replaces the whole list, but an entry keeps the fields that are left out of it.

use serde_json::{Value, json};

use crate::job::{Job, MEMBER_COUNT};
use crate::schema::{DecimalForm, Type};

pub struct Dataset {
    columns: Vec<Value>,
    metrics: Vec<Value>,
    always_filters_time: Value,
    has_new_columns: bool,
    pub changes: Vec<String>,
}

impl Dataset {
    pub fn new(read: Value) -> Self {
        let entries = |list: &str, fields: &[&str]| {
            let entry = |entry: &Value| fields.iter().map(|&field| (field, entry[field].clone())).collect();
            read[list].as_array().into_iter().flatten().map(entry).collect()
        };
        Self {
            columns: entries("columns", &["id", "column_name", "expression", "type"]),
            metrics: entries("metrics", &["id", "metric_name", "expression"]),
            always_filters_time: read["always_filter_main_dttm"].clone(),
            has_new_columns: false,
            changes: Vec::new(),
        }
    }

    /// Makes the physical columns Druid's, unless it has none. Gives those that a calculated column hides.
    pub fn follow(&mut self, druids: &[(String, String)]) -> Vec<String> {
        let is_lost = |column: &mut Value| {
            !is_calculated(column)
                && !druids.is_empty()
                && druids.iter().all(|(name, _)| column["column_name"] != **name)
        };
        let lost: Vec<Value> = self.columns.extract_if(.., is_lost).collect();
        self.changes.extend(lost.iter().map(|column| format!("removed {}", column["column_name"])));
        let mut hidden = Vec::new();
        for (name, sql_type) in druids {
            let kind = match sql_type.as_str() {
                "VARCHAR" => "STRING",
                "BIGINT" | "TIMESTAMP" => "LONG",
                "FLOAT" | "DOUBLE" => "FLOAT",
                other => other,
            };
            let is_plain = |own: &Value| ["STRING", "LONG", "FLOAT"].iter().any(|plain| own == plain);
            match self.columns.iter_mut().find(|column| column["column_name"] == **name) {
                Some(column) if is_calculated(column) => hidden.push(name.clone()),
                // Any other type is an analyst's choice, or another driver's name for the same.
                Some(column) if column["type"] != kind && is_plain(&column["type"]) && is_plain(&kind.into()) => {
                    column["type"] = kind.into();
                    self.changes.push(format!("retyped {name:?}"));
                }
                Some(_) => {}
                None => {
                    self.columns.push(json!({"column_name": name, "type": kind}));
                    self.changes.push(format!("added {name:?}"));
                }
            }
        }
        self.has_new_columns = !self.changes.is_empty();
        hidden
    }

    /// Gives each scaled decimal a column in its own units, and a sum that divides only at the end.
    pub fn describe_decimals(&mut self, job: &Job) {
        for column in job.schema.columns.iter().filter(|column| column.load) {
            let Type::Decimal { scale, form: DecimalForm::Long, .. } = column.pinned else { continue };
            if self.columns.iter().all(|own| own["column_name"] != column.field().name) {
                continue;
            }
            let units = |scale: u32| format!("\"{}_e{scale}\"", column.name.replace('"', "\"\""));
            let divisor = |scale: u32| format!("1{}.0", "0".repeat(scale as usize));
            let value = |scale, _| format!("{} / {}", units(scale), divisor(scale));
            let sum = |scale, is_weighted: bool| {
                format!(
                    "SUM({}{}) / {}",
                    units(scale),
                    if is_weighted { format!(" * \"{MEMBER_COUNT}\"") } else { String::new() },
                    divisor(scale)
                )
            };
            let (form, metric) = ((scale, job.cluster.is_some()), format!("sum_{}", column.name));
            if put(&mut self.columns, json!({"column_name": column.name, "type": "DOUBLE"}), "column_name", form, value)
            {
                self.has_new_columns = true;
                self.changes.push(format!("calculated {:?}", column.name));
            }
            if put(&mut self.metrics, json!({"metric_name": metric}), "metric_name", form, sum) {
                self.changes.push(format!("calculated {metric:?}"));
            }
        }
    }

    /// Putting the metrics is what changes the cache's key. The flag would be reset if it were left out.
    pub fn update(&self) -> Value {
        let mut update = json!({"metrics": self.metrics, "always_filter_main_dttm": self.always_filters_time});
        if self.has_new_columns {
            update["columns"] = self.columns.clone().into();
        }
        update
    }

    /// These names, and those of the calculated columns and metrics that use them.
    pub fn depending_on(&self, columns: &[String]) -> Vec<String> {
        let uses = |entry: &&Value| {
            columns.iter().any(|column| mentions(entry["expression"].as_str().unwrap_or_default(), column))
        };
        let names = self
            .columns
            .iter()
            .chain(&self.metrics)
            .filter(uses)
            .filter_map(|entry| entry["column_name"].as_str().or(entry["metric_name"].as_str()));
        names.map(str::to_owned).chain(columns.iter().cloned()).collect()
    }
}

/// Adds an entry, or brings up to date one whose expression is segmill's own. Says whether it did either.
fn put(
    list: &mut Vec<Value>,
    mut new: Value,
    key: &str,
    (scale, is_weighted): (u32, bool),
    expression: impl Fn(u32, bool) -> String,
) -> bool {
    new["expression"] = expression(scale, is_weighted).into();
    let is_ours = |text: &Value| {
        (0..=38).any(|scale| [false, true].iter().any(|&is_weighted| *text == expression(scale, is_weighted)))
    };
    match list.iter_mut().find(|own| own[key] == new[key]) {
        Some(own) if own["expression"] != new["expression"] && is_ours(&own["expression"]) => {
            own["expression"] = new["expression"].take()
        }
        Some(_) => return false,
        None => list.push(new),
    }
    true
}

fn is_calculated(column: &Value) -> bool {
    column["expression"].as_str().is_some_and(|expression| !expression.is_empty())
}

/// Whether SQL or JSON has a name as a word of its own, other than as a key.
pub fn mentions(text: &str, name: &str) -> bool {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let escaped: String = name
        .encode_utf16()
        .map(|unit| if unit < 128 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") })
        .collect();
    [name, &escaped].iter().flat_map(|name| text.match_indices(name)).any(|(at, found)| {
        let after = &text[at + found.len()..];
        !text[..at].ends_with(is_word) && !after.starts_with(is_word) && !after.starts_with("\":")
    })
}
