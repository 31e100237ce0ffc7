//! Edits a dataset so that all an analyst has set stays.
//!
//! Superset's own refresh resets flags and erases calculated columns, so columns are put one by one. A list that is put
//! replaces the whole list, but an entry keeps the fields that are left out of it.

use serde_json::{Value, json};

use super::scaled::{self, Scaled};
use crate::job::{Job, MEMBER_COUNT};
use crate::schema::{Column, DecimalForm, Type, quote};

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

    /// Makes the physical columns the target's, unless it has none. Gives those that a calculated column hides.
    pub fn follow(&mut self, served: &[(String, String)], superset_type: fn(&str) -> &str) -> Vec<String> {
        let is_lost = |column: &mut Value| {
            !is_calculated(column)
                && !served.is_empty()
                && served.iter().all(|(name, _)| column["column_name"] != **name)
        };
        let lost: Vec<Value> = self.columns.extract_if(.., is_lost).collect();
        self.changes.extend(lost.iter().map(|column| format!("removed {}", column["column_name"])));
        let mut hidden = Vec::new();
        for (name, sql_type) in served {
            let kind = superset_type(sql_type);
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
                    self.columns.push(json!({"column_name": name, "type": kind, "is_dttm": kind == "DATE" || kind.starts_with("TIMESTAMP")}));
                    self.changes.push(format!("added {name:?}"));
                }
            }
        }
        self.has_new_columns = !self.changes.is_empty();
        hidden
    }

    /// Gives each of a table's decimals a sum, which is weighted where a row stands for a group.
    pub fn sum_decimals(&mut self, job: &Job, served: &[(String, String)]) {
        let has = |name: &str| served.iter().any(|(own, _)| own == name);
        let is_weighted = job.cluster.is_some() && has(MEMBER_COUNT);
        for column in job
            .schema
            .columns
            .iter()
            .filter(|column| matches!(column.pinned, Type::Decimal { .. }) && has(&column.name))
        {
            let metric = format!("sum_{}", column.name);
            let sum = json!({"metric_name": metric, "expression": scaled::sum(&quote(&column.name), is_weighted)});
            if put(&mut self.metrics, sum, "metric_name", &column.name) {
                self.changes.push(format!("calculated {metric:?}"));
            }
        }
    }

    /// Gives each scaled decimal a column in its own units, and a sum that divides only at the end.
    pub fn describe_decimals(&mut self, job: &Job) {
        for column in scaled_decimals(job) {
            // Until every chunk is reloaded, a rescaled decimal is in several columns.
            let is_its_own = |field: &str| {
                let is_anothers = |other: &Column| other.name != column.name && other.field().name == field;
                self.columns.iter().any(|own| own["column_name"] == field)
                    && !job.schema.columns.iter().any(is_anothers)
            };
            let Some(decimal) = Scaled::among(&column.name, is_its_own) else { continue };
            let value = json!({"column_name": column.name, "type": "DOUBLE", "expression": decimal.value()});
            if put(&mut self.columns, value, "column_name", &column.name) {
                self.has_new_columns = true;
                self.changes.push(format!("calculated {:?}", column.name));
            }
            let metric = format!("sum_{}", column.name);
            let sum = json!({"metric_name": metric, "expression": decimal.sum(job.cluster.is_some())});
            if put(&mut self.metrics, sum, "metric_name", &column.name) {
                self.changes.push(format!("calculated {metric:?}"));
            }
        }
    }

    /// Takes back what was calculated for a decimal that is no longer scaled, once Druid has it otherwise or not at all.
    pub fn retire_decimals(&mut self, job: &Job, druids: &[(String, String)]) {
        let druids_type = |name: &str| druids.iter().find(|(own, _)| own == name).map(|(_, kind)| kind.as_str());
        let is_retired = |column: &mut Value| {
            let name = column["column_name"].as_str().unwrap_or_default();
            Scaled::is_behind(column, name)
                && !druids.is_empty()
                && scaled_decimals(job).all(|decimal| decimal.name != name)
                && (druids_type(name).is_some() || Scaled::among(name, |field| druids_type(field).is_some()).is_none())
        };
        for mut column in self.columns.extract_if(.., is_retired).collect::<Vec<_>>() {
            let name = column["column_name"].as_str().unwrap_or_default().to_owned();
            let is_its_sum =
                |metric: &mut Value| metric["metric_name"] == format!("sum_{name}") && Scaled::is_behind(metric, &name);
            let (sum, kind) = (self.metrics.extract_if(.., is_its_sum).next(), druids_type(&name));
            if let Some(mut sum) = sum.filter(|_| kind.is_some_and(|kind| kind != "VARCHAR")) {
                sum["expression"] = scaled::sum(&quote(&name), job.cluster.is_some()).into();
                self.metrics.push(sum);
            }
            if kind.is_some() {
                (column["expression"], column["type"]) = ("".into(), "FLOAT".into());
                self.columns.push(column);
            }
            self.changes.push(format!("no longer calculated {name:?}"));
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

/// What Superset calls one of Druid's SQL types.
pub fn druid_type(sql_type: &str) -> &str {
    match sql_type {
        "VARCHAR" => "STRING",
        "BIGINT" | "TIMESTAMP" => "LONG",
        "FLOAT" | "DOUBLE" => "FLOAT",
        other => other,
    }
}

/// Adds an entry, or brings up to date one whose expression is segmill's own. Says whether it did either.
fn put(list: &mut Vec<Value>, mut new: Value, key: &str, decimal: &str) -> bool {
    match list.iter_mut().find(|own| own[key] == new[key]) {
        Some(own) if own["expression"] != new["expression"] && Scaled::is_behind(own, decimal) => {
            own["expression"] = new["expression"].take()
        }
        Some(_) => return false,
        None => list.push(new),
    }
    true
}

fn scaled_decimals(job: &Job) -> impl Iterator<Item = &Column> {
    let is_scaled =
        |column: &&Column| column.load && matches!(column.pinned, Type::Decimal { form: DecimalForm::Long, .. });
    job.schema.columns.iter().filter(is_scaled)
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
