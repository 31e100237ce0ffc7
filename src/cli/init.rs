use std::io::Write;

use clap::{ArgGroup, Args};
use serde_json::json;
use tokio::task::block_in_place;

use super::{Global, Output};
use crate::error::{Error, Result};
use crate::run::{self, Wish};

#[derive(Args)]
#[command(group = ArgGroup::new("sql").requires("database"), group = ArgGroup::new("rows"))]
#[command(
    after_help = "Examples:\n  segmill init\n  segmill init --database shop --table quotes --time quoted_at > quotes.toml"
)]
pub struct Init {
    /// A database of segmill.toml
    #[arg(long, requires = "sql")]
    database: Option<String>,
    /// A table or view of it
    #[arg(long, groups = ["sql", "rows"])]
    table: Option<String>,
    /// Or a SELECT
    #[arg(long, groups = ["sql", "rows"])]
    query: Option<String>,
    /// Or CSV, JSON or Parquet files
    #[arg(long, value_name = "GLOB", group = "rows")]
    files: Option<String>,
    /// The column that becomes __time [default: none, and the table is one chunk]
    #[arg(long, value_name = "COLUMN", requires = "rows")]
    time: Option<String>,
    /// The name in Druid [default: the table's or the file's]
    #[arg(long, requires = "rows")]
    datasource: Option<String>,
}

impl Init {
    pub(super) fn run(self, global: &Global) -> Result<Output> {
        let source =
            [("database", &self.database), ("table", &self.table), ("query", &self.query), ("files", &self.files)];
        let source: Vec<_> = source.into_iter().filter_map(|(key, value)| Some((key, value.clone()?))).collect();
        if source.is_empty() {
            return write_starter();
        }
        let table = self.table.as_deref().and_then(|table| table.rsplit('.').next());
        let file = self
            .files
            .iter()
            .flat_map(|files| files.rsplit('/'))
            .filter_map(|step| step.split(['.', '*', '?', '[']).next())
            .find(|stem| !stem.is_empty());
        let name = table.or(file).unwrap_or("results").replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let wish = Wish { datasource: self.datasource.as_deref().unwrap_or(&name), time: self.time.as_deref(), source };
        let job = block_in_place(|| run::draft(&wish, global.config.as_deref()))?;
        Output::new(job.clone(), json!({"job": job}))
    }
}

fn write_starter() -> Result<Output> {
    const NAME: &str = "segmill.toml";
    let written = std::fs::File::create_new(NAME).and_then(|mut file| file.write_all(include_bytes!("starter.toml")));
    written.map_err(|error| {
        Error::usage(format!("cannot create {NAME}: {error}")).note("To draft a job, give --table, --query or --files.")
    })?;
    let next = "segmill init --database shop --table TABLE --time COLUMN > job.toml";
    Output::new(format!("wrote {NAME}; fill it in, then draft a job:\n  {next}\n"), json!({"wrote": NAME}))
}
