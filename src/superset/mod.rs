//! Keeps Superset's datasets in step with a datasource.

mod client;
mod dataset;
mod scaled;

use std::collections::BTreeSet;

use reqwest::Method;
use serde::Serialize;
use serde_json::{Value, json};

pub use client::Superset;
use dataset::Dataset;

use crate::error::{Error, Result};
use crate::job::Job;
use crate::schema::Relation;

#[derive(Debug, Default, Serialize)]
pub struct Synced {
    pub datasets: usize,
    /// What was added, retyped and removed, in words.
    pub changes: Vec<String>,
}

impl Superset {
    /// Cached charts are made stale whatever else happens.
    pub async fn sync(&self, job: &Job, relations: &[Relation]) -> Result<Synced> {
        let (mut synced, mut clashes) = (Synced::default(), Vec::new());
        for Relation { catalog, schema, name, columns } in relations {
            let mut ids = self.datasets(name, Some(schema), catalog.as_ref()).await?;
            if ids.is_empty() && !columns.is_empty() {
                let dataset =
                    json!({"database": self.database, "catalog": catalog, "schema": schema, "table_name": name});
                ids.push(self.call(Method::POST, "dataset/", Some(&dataset)).await?["id"].take());
            }
            synced.datasets += ids.len();
            for id in ids {
                let mut dataset = self.dataset(&id).await?;
                if job.table().is_some() {
                    clashes.extend(dataset.follow(columns, |sql_type| sql_type));
                    dataset.sum_decimals(job, columns);
                } else {
                    dataset.retire_decimals(job, columns);
                    clashes.extend(dataset.follow(columns, dataset::druid_type));
                    dataset.describe_decimals(job);
                }
                self.call(Method::PUT, &format!("dataset/{id}"), Some(&dataset.update())).await?;
                synced.changes.extend(dataset.changes);
            }
        }
        match clashes.first() {
            Some(name) => Err(Error::usage(format!(
                "the new column `{name}` is hidden in Superset by a calculated column of that name"
            ))
            .note("Rename the calculated one, then run `segmill superset sync`.")),
            None => Ok(synced),
        }
    }

    /// The titles of the charts that use any of these columns, be it through a calculated column or a metric.
    pub async fn charts_using(&self, job: &Job, columns: &[String]) -> Result<Vec<String>> {
        let mut titles = BTreeSet::new();
        let (name, schema) = job.table().map_or((&job.datasource, None), |table| (&table.name, table.schema.as_ref()));
        for id in self.datasets(name, schema, None).await? {
            let names = self.dataset(&id).await?.depending_on(columns);
            let filters = json!([{"col": "datasource_id", "opr": "eq", "value": id}, {"col": "datasource_type", "opr": "eq", "value": "table"}]);
            for chart in self.list("chart", filters, &["id", "slice_name", "params"]).await? {
                if names.iter().any(|name| dataset::mentions(chart["params"].as_str().unwrap_or_default(), name)) {
                    titles.insert(chart["slice_name"].as_str().unwrap_or_default().to_owned());
                }
            }
        }
        Ok(titles.into_iter().collect())
    }

    async fn dataset(&self, id: &Value) -> Result<Dataset> {
        Ok(Dataset::new(self.call(Method::GET, &format!("dataset/{id}"), None).await?["result"].take()))
    }

    /// The ids of the physical datasets on a table. One that names no schema or catalog is taken to mean this one.
    async fn datasets(&self, table: &str, schema: Option<&String>, catalog: Option<&String>) -> Result<Vec<Value>> {
        let found = self
            .list(
                "dataset",
                json!([{"col": "table_name", "opr": "eq", "value": table}]),
                &["id", "database.id", "sql", "schema", "catalog"],
            )
            .await?;
        let is_ours = |dataset: &&Value| {
            let fits = |key: &str, wanted: Option<&String>| {
                dataset[key]
                    .as_str()
                    .filter(|own| !own.is_empty())
                    .zip(wanted)
                    .is_none_or(|(own, wanted)| own == wanted)
            };
            fits("schema", schema)
                && fits("catalog", catalog)
                && dataset["database"]["id"] == self.database
                && dataset["sql"].as_str().is_none_or(str::is_empty)
        };
        Ok(found.iter().filter(is_ours).map(|dataset| dataset["id"].clone()).collect())
    }
}
