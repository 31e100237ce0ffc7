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

#[derive(Debug, Default, Serialize)]
pub struct Synced {
    pub datasets: usize,
    /// What was added, retyped and removed, in words.
    pub changes: Vec<String>,
}

impl Superset {
    /// `columns` are Druid's, each with its SQL type. Cached charts are made stale whatever else happens.
    pub async fn sync(&self, job: &Job, columns: &[(String, String)]) -> Result<Synced> {
        let mut ids = self.datasets(&job.datasource).await?;
        if ids.is_empty() && !columns.is_empty() {
            let dataset = json!({"database": self.database, "schema": "druid", "table_name": job.datasource});
            ids.push(self.call(Method::POST, "dataset/", Some(&dataset)).await?["id"].take());
        }
        let (mut synced, mut clashes) = (Synced { datasets: ids.len(), ..Synced::default() }, Vec::new());
        for id in ids {
            let mut dataset =
                Dataset::new(self.call(Method::GET, &format!("dataset/{id}"), None).await?["result"].take());
            dataset.retire_decimals(job, columns);
            clashes.extend(dataset.follow(columns));
            dataset.describe_decimals(job);
            self.call(Method::PUT, &format!("dataset/{id}"), Some(&dataset.update())).await?;
            synced.changes.extend(dataset.changes);
        }
        match clashes.first() {
            Some(name) => Err(Error::usage(format!(
                "Druid's new column `{name}` is hidden in Superset by a calculated column of that name"
            ))
            .note("Rename the calculated one, then run `segmill superset sync`.")),
            None => Ok(synced),
        }
    }

    /// The titles of the charts that use any of these columns, be it through a calculated column or a metric.
    pub async fn charts_using(&self, datasource: &str, columns: &[String]) -> Result<Vec<String>> {
        let mut titles = BTreeSet::new();
        for id in self.datasets(datasource).await? {
            let names = Dataset::new(self.call(Method::GET, &format!("dataset/{id}"), None).await?["result"].take())
                .depending_on(columns);
            let filters = json!([{"col": "datasource_id", "opr": "eq", "value": id}, {"col": "datasource_type", "opr": "eq", "value": "table"}]);
            for chart in self.list("chart", filters, &["id", "slice_name", "params"]).await? {
                if names.iter().any(|name| dataset::mentions(chart["params"].as_str().unwrap_or_default(), name)) {
                    titles.insert(chart["slice_name"].as_str().unwrap_or_default().to_owned());
                }
            }
        }
        Ok(titles.into_iter().collect())
    }

    /// The ids of the physical datasets on a table.
    async fn datasets(&self, table: &str) -> Result<Vec<Value>> {
        let found = self
            .list("dataset", json!([{"col": "table_name", "opr": "eq", "value": table}]), &["id", "database.id", "sql"])
            .await?;
        let is_ours = |dataset: &&Value| {
            dataset["database"]["id"] == self.database && dataset["sql"].as_str().is_none_or(str::is_empty)
        };
        Ok(found.iter().filter(is_ours).map(|dataset| dataset["id"].clone()).collect())
    }
}
