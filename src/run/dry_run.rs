//! What a load would ask of the source and of Druid. It reads no rows and writes nothing.

use serde::Serialize;
use serde_json::Value;
use tokio::task::block_in_place;

use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::source::{self, Scope};
use crate::stage;
use crate::version::StagedFile;

#[derive(Serialize)]
pub struct DryRun {
    pub intervals: Vec<Interval>,
    pub sql: Vec<String>,
    pub files: Vec<String>,
    /// For one chunk, with one file standing in for those that would be staged.
    pub spec: Value,
}

pub async fn dry_run(job: &Job, named: &[Interval], options: Options) -> Result<DryRun> {
    let run = Run::new(job, named, options, &|_| {}).await?;
    let (sql, files) = match (job.mode, named) {
        (Mode::Upsert, []) => {
            let feed = run.stored_feed(&run.open_ledger().await?)?;
            block_in_place(|| source::plan(job, run.scope_of_changes(&feed, &run.notice(&feed)?)))?
        }
        (Mode::Upsert, _) if job.sources[0].sql().is_none() => Default::default(),
        (_, []) => block_in_place(|| source::plan(job, Scope::All))?,
        _ => block_in_place(|| source::plan(job, Scope::Chunks(named)))?,
    };

    let chunk = named.first().copied().or_else(|| job.calendar.chunk_at(run.began.timestamp_millis()));
    let chunk = chunk.ok_or_else(|| Error::usage("--now is out of range"))?;
    let mut version = stage::empty(job, chunk);
    version.files.push(StagedFile {
        key: stage::file_key(job, chunk, &run.id, 0),
        rows: 0,
        bytes: 0,
        checksum: String::new(),
    });
    Ok(DryRun { intervals: named.to_vec(), sql, files, spec: run.target.preview(&version).await? })
}
