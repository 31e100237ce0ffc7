//! Compares the ledger with what is served, and with the source. Nothing is changed.

use serde::Serialize;
use tokio::runtime::Handle;
use tokio::task::block_in_place;

use super::replace::Counts;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::Ledger;
use crate::progress::Progress;
use crate::shape::{self, Comparison, Difference};
use crate::version::Version;

#[derive(Serialize)]
pub struct Verification {
    pub interval: Interval,
    pub outcome: Finding,
    pub rows: u64,
    pub version: Option<u32>,
    pub differences: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Finding {
    Agrees,
    Differs,
    /// Behind a drop rule, so there is nothing to compare.
    Expired,
    /// Given back to another loader, so there is nothing to compare either.
    Returned,
}

/// With no chunks named, all that the ledger knows.
pub async fn verify(
    job: &Job,
    named: &[Interval],
    with_source: bool,
    options: Options,
    progress: Progress<'_>,
) -> Result<Vec<Verification>> {
    let mut run = Run::new(job, named, options, progress).await?;
    run.step("checking");
    let (ledger, rules) = tokio::try_join!(run.open_ledger(), run.target.check(&[]))?;
    if named.is_empty() {
        run.named = ledger.chunks().map(|(chunk, _)| chunk).collect();
    }
    let (survey, current) = tokio::try_join!(run.target.survey(&run.named), ledger.current(&run.named))?;
    let versions: Vec<&Version> = run.named.iter().filter_map(|chunk| current.get(chunk)).collect();
    let mut served = run.target.differences(&survey, &versions).await?;
    let source = if with_source && !run.named.is_empty() { run.compare(&ledger)? } else { Comparison::default() };

    let verification = |&chunk: &Interval| {
        let mut differences = served.remove(&chunk).unwrap_or_default();
        if !current.contains_key(&chunk) && survey.has_rows(chunk) && !ledger.is_held(chunk) {
            differences.push("it has rows that segmill did not load".to_owned());
        }
        if !ledger.is_settled(chunk) {
            differences.push("a load of it is under way, or ended without being verified".to_owned());
        }
        if let Some(&Difference { added, removed, changed, .. }) =
            source.chunks.get(&chunk).filter(|one| one.added + one.removed + one.changed > 0)
        {
            differences.push(format!("a reload would add {added} rows, remove {removed} and change {changed}"));
        }
        let outcome = match rules.discarding(chunk, chrono::Utc::now()) {
            Some(_) => (differences.clear(), Finding::Expired).1,
            None if differences.is_empty() && ledger.is_held(chunk) && !current.contains_key(&chunk) => {
                Finding::Returned
            }
            None if differences.is_empty() => Finding::Agrees,
            None => Finding::Differs,
        };
        let version = current.get(&chunk);
        Verification {
            interval: chunk,
            outcome,
            rows: version.map_or(0, |one| one.staged.rows()),
            version: version.map(|one| one.number),
            differences,
        }
    };
    Ok(run.named.iter().map(verification).collect())
}

/// What a reload of these chunks would change in their current versions.
pub async fn diff(job: &Job, named: &[Interval], options: Options, progress: Progress<'_>) -> Result<Comparison> {
    let run = Run::new(job, named, options, progress).await?;
    let ledger = run.open_ledger().await?;
    if let Some(unknown) = named.iter().find(|&&chunk| ledger.chunk(chunk).is_none_or(|state| state.current.is_none()))
    {
        run.warn(&format!("segmill has no version of {}, so all of its rows count as added", unknown.brief()));
    }
    let mut comparison = run.compare(&ledger)?;
    for &chunk in named {
        comparison.chunks.entry(chunk).or_default();
    }
    Ok(comparison)
}

impl Run<'_> {
    fn compare(&self, ledger: &Ledger) -> Result<Comparison> {
        let job = self.job;
        if job.mode == Mode::Upsert && job.sources.iter().any(|source| source.sql().is_none()) {
            return Err(Error::usage(
                "an upsert's files hold only changes, so they cannot say what a chunk should have",
            ));
        }
        let key: Vec<usize> = match (&job.group, &job.cluster) {
            (_, Some(cluster)) => {
                let item = cluster.kept().enumerate().filter(|(_, column)| !cluster.metrics.contains(column));
                item.map(|(position, _)| position).chain([job.schema.columns.len() - 2]).collect()
            }
            (Some(group), _) => (0..usize::from(job.schema.has_time) + group.by.len()).collect(),
            _ => job.key.clone(),
        };
        self.step("comparing");
        block_in_place(|| {
            let (counts, current) = (Counts::default(), Handle::current().block_on(ledger.current(&self.named))?);
            let flows = [self.read_back(current.values().map(|version| &version.staged)), self.shaped(&counts)?.0];
            shape::compare(&job.schema, &key, job.calendar, flows, self.options.memory / 2)
        })
    }
}
