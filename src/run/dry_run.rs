//! What a load would ask of the source and of Druid. It reads no rows and writes nothing.

use serde::Serialize;
use serde_json::Value;

use super::{Options, Run};
use crate::error::Result;
use crate::interval::Interval;
use crate::job::Job;
use crate::source::Reading;
use crate::stage;
use crate::version::{Staged, StagedFile};

#[derive(Serialize)]
pub struct DryRun {
    pub intervals: Vec<Interval>,
    pub sql: Vec<String>,
    /// For the first chunk, with one file standing in for those that would be staged.
    pub spec: Value,
}

pub async fn dry_run(job: &Job, chunks: &[Interval], options: Options) -> Result<DryRun> {
    let run = Run::new(job, options, &|_| {}).await?;
    let statements = tokio::task::block_in_place(|| Reading::open(job, chunks).map(|reading| reading.statements))?;
    let mut version = Staged::empty(chunks[0], job.schema.fields().to_vec(), job.format);
    let key = stage::file_key(job, chunks[0], &run.id, 0);
    version.files.push(StagedFile { key, rows: 0, bytes: 0, checksum: String::new() });
    Ok(DryRun {
        intervals: chunks.to_vec(),
        sql: statements.into_iter().map(|statement| statement.sql).collect(),
        spec: run.target.preview(&version),
    })
}
