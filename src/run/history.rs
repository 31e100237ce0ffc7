//! The versions that are kept.

use chrono::{DateTime, Utc};
use serde::Serialize;

use crate::error::Result;
use crate::figures::Figures;
use crate::interval::Interval;
use crate::job::Job;
use crate::ledger::Ledger;
use crate::store::Store;
use crate::version::{Cause, Version};

#[derive(Serialize)]
pub struct Past {
    pub interval: Interval,
    pub version: u32,
    pub is_current: bool,
    pub at: DateTime<Utc>,
    /// What made it, in words.
    pub cause: String,
    /// In an upsert, the run that made it, if that can still be rolled back.
    pub run: Option<u64>,
    pub rows: u64,
    pub digest: String,
    pub figures: Figures,
    /// Relative to the store.
    pub files: Vec<String>,
}

/// By chunk, and newest first. With no chunks named, those that an upsert's kept runs changed.
pub async fn history(job: &Job, named: &[Interval]) -> Result<Vec<Past>> {
    let ledger = Ledger::open(&Store::open(&job.store).await, &job.home()).await?;
    let run_of = |record: u64| ledger.runs().binary_search_by_key(&record, |run| run.record).ok().map(|_| record);
    let kept = ledger.chunks().flat_map(|(chunk, state)| state.kept().map(move |kept| (chunk, kept)));
    let wanted =
        kept.filter(
            |(chunk, kept)| {
                if named.is_empty() { run_of(kept.record).is_some() } else { named.binary_search(chunk).is_ok() }
            },
        );
    let past = |(at, version): (DateTime<Utc>, Version)| {
        let state = ledger.chunk(version.chunk()).expect("it came from there");
        let cause = match version.cause {
            Cause::Load if version.replaced.is_empty() => "load".to_owned(),
            Cause::Load => "load over another loader's rows".to_owned(),
            Cause::Rollback(number) => format!("rollback to {number}"),
            other => format!("{other:?}").to_lowercase(),
        };
        Past {
            interval: version.chunk(),
            version: version.number,
            is_current: state.current.is_some_and(|current| current.version == version.number),
            at,
            cause,
            run: state.kept().find(|kept| kept.version == version.number).and_then(|kept| run_of(kept.record)),
            rows: version.staged.rows(),
            digest: format!("{:032x}", version.staged.digest.stored),
            files: version.staged.files.into_iter().map(|file| file.key).collect(),
            figures: version.staged.figures,
        }
    };
    let mut all: Vec<Past> = ledger.versions(wanted).await?.into_iter().rev().map(past).collect();
    if !named.is_empty() {
        all.sort_by_key(|past| past.interval);
    }
    Ok(all)
}
