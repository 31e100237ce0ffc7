//! Removes the rows of some chunks: from view, or for good.

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::decide::Decisions;
use super::report::Report;
use super::session::Session;
use super::{Options, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Chunk, Entry, Ledger, Terms};
use crate::progress::Progress;
use crate::stage;
use crate::store::Object;
use crate::target::{Doomed, Survey};
use crate::version::{Cause, Version};

/// What a kill would destroy.
#[derive(Serialize)]
pub struct Losses {
    pub rows: u64,
    #[serde(flatten)]
    pub doomed: Doomed,
    pub staged_files: usize,
    pub staged_bytes: u64,
}

pub async fn losses(job: &Job, named: &[Interval], options: Options) -> Result<Losses> {
    let run = Run::new(job, named, options, &|_| {}).await?;
    let ledger = run.open_ledger().await?;
    let (doomed, survey, files) = tokio::try_join!(run.doomed(&ledger), run.target.survey(named), run.staged_copies())?;
    let rows = named.iter().filter_map(|&chunk| survey.rows(chunk)).sum();
    Ok(Losses { rows, doomed, staged_files: files.len(), staged_bytes: files.iter().map(|file| file.bytes).sum() })
}

/// Publishes an empty version of each chunk, and holds it.
pub async fn delete(
    job: &Job,
    named: &[Interval],
    kills: bool,
    options: Options,
    progress: Progress<'_>,
) -> Result<Report> {
    let delete = async |run: &mut Run, Session { ledger, .. }: &mut Session| {
        run.refuse_other_calendar(ledger)?;
        if kills {
            run.doomed(ledger).await?;
        }
        // The keys stay in the index, where they lead to an empty chunk.
        let feed = if job.mode == Mode::Upsert { Some(run.feed(ledger).await?) } else { None };
        let (mut decisions, mut current) = Decisions::begin(run, ledger, named).await?;
        // An upsert's files are applied once, so nothing would refill the chunk, and a hold would lose new changes.
        let is_held = job.mode != Mode::Upsert || job.sources.iter().all(|source| source.sql().is_some());
        for &chunk in named {
            if !kills && run.erases_for_good(ledger, &decisions.before, chunk, current.get(&chunk)) {
                return Err(Error::data(format!(
                    "{} has rows that segmill did not load, so no rollback would bring them back",
                    chunk.brief()
                ))
                .note("Run `adopt` or `ingest --interval` first, or pass --kill."));
            }
            let version =
                Version { is_held, ..Version::new(ledger.next_number(chunk), Cause::Delete, stage::empty(job, chunk)) };
            match current.remove(&chunk) {
                // Deleting twice must not put the rows further from a rollback.
                Some(current)
                    if current.cause == Cause::Delete
                        && current.is_held == is_held
                        && !decisions.before.has_rows(chunk) =>
                {
                    decisions.put(ledger, current, None);
                }
                current => decisions.put(ledger, version, current),
            }
        }
        let before = decisions.before.clone();
        let mut report = run.carry_out(ledger, decisions, Vec::from_iter(feed.map(Entry::Feed))).await;
        if report.error().is_none() {
            let rest = run.remove_old_rows(ledger, before, kills).await;
            report.afterwards =
                rest.err().map(|error| error.note("The rows are hidden already. Run the same command again."));
        }
        Ok(report)
    };
    Run::new(job, named, options, progress).await?.exclusively(&[], Terms::default(), delete).await
}

impl Run<'_> {
    async fn doomed(&self, ledger: &Ledger) -> Result<Doomed> {
        let Some(druid) = self.target.druid() else { return Ok(Doomed::default()) };
        let kept = self
            .named
            .iter()
            .flat_map(|&chunk| ledger.chunk(chunk).into_iter().flat_map(Chunk::kept).map(move |kept| (chunk, kept)));
        let retired = ledger.versions(kept).await?.into_iter().flat_map(|(_, version)| version.replaced).collect();
        druid.doomed(&self.named, retired).await
    }

    async fn remove_old_rows(&self, ledger: &mut Ledger, before: Survey, kills: bool) -> Result<()> {
        // A compaction that is under way would otherwise bring them back.
        ledger.check_unfenced(&self.id).await?;
        if let Some(druid) = self.target.druid() {
            druid.retire_hidden(before, &self.named).await?;
        }
        let Some(span) = Interval::span(self.named.iter().copied()).filter(|_| kills) else { return Ok(()) };
        self.step("killing");
        let before = DateTime::<Utc>::MAX_UTC;
        self.commit(ledger, self.named.iter().map(|&chunk| Entry::Forgotten { chunk, before }).collect()).await?;
        if let Some(druid) = self.target.druid() {
            druid.kill(&format!("segmill_{}_{}_kill", self.job.datasource, self.id), span).await?;
        }
        let copies = self.staged_copies().await?;
        ledger.check_unfenced(&self.id).await?;
        self.store.delete(&copies.into_iter().map(|file| file.key).collect::<Vec<_>>()).await
    }

    async fn staged_copies(&self) -> Result<Vec<Object>> {
        let mut files = Vec::new();
        for &chunk in &self.named {
            files.extend(self.store.objects(&stage::chunk_folder(self.job, chunk)).await?);
        }
        Ok(files)
    }
}
