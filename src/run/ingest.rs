//! A load, from start to finish.

use super::decide::Decisions;
use super::report::{Done, Report};
use super::session::Session;
use super::{Options, Prepared, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Job, Mode};
use crate::ledger::{Entry, Ledger, Terms};
use crate::progress::Progress;
use crate::shape::{Mapping, Summary};
use crate::target::Target;

/// Makes the `named` chunks, which must be in order, equal to the source. With none, takes a whole snapshot or applies
/// an upsert's changes.
pub async fn ingest(job: &Job, named: &[Interval], options: Options, progress: Progress<'_>) -> Result<Report> {
    let run = Run::new(job, named, options, progress).await?;
    run.exclusively(named, Terms::default(), async |run, session| match run.load(session).await {
        Err(error) if !named.is_empty() => Ok(run.record_failure(&mut session.ledger, error).await),
        loaded => loaded,
    })
    .await
}

impl Run<'_> {
    /// An error means that the datasource was not changed.
    pub(super) async fn load(&self, session: &mut Session) -> Result<Report> {
        let mut together = Vec::new();
        if session.ledger.is_paused() && self.named.is_empty() {
            if !self.options.force {
                return Err(Error::usage(
                    "the job is paused since its rollback, so that the same changes are not applied again",
                )
                .note("Fix the source, then run `ingest --force`."));
            }
            together.push(Entry::Paused(false));
        }

        self.refuse_own_source().await?;
        let outline = self.guard_schema(&session.ledger).await?;

        self.step("staging");
        let Prepared { staged, feed, clustered } = match self.job.mode {
            Mode::Replace if self.named.is_empty() => self.stage_anew(&[Interval::ETERNITY]).await?,
            Mode::Replace => self.stage_anew(&self.named).await?,
            Mode::Snapshot => self.stage_snapshot(&session.ledger).await?,
            Mode::Upsert => self.stage_upsert(&mut session.ledger).await?,
        };
        together.extend(feed.map(Entry::Feed));

        self.step("guarding");
        let decisions = self.decide(session, staged).await?;
        let cluster = self.extend_mapping(clustered).await?;
        self.commit(&mut session.ledger, outline).await?;

        Ok(Report { cluster, ..self.carry_out(&mut session.ledger, decisions, together).await })
    }

    /// Publishes, verifies and records. What is `together` is recorded only if every chunk succeeds.
    pub(super) async fn carry_out(
        &self,
        ledger: &mut Ledger,
        decisions: Decisions,
        mut together: Vec<Entry>,
    ) -> Report {
        let Decisions { mut done, changes, before } = decisions;
        self.discard_files(done.iter().filter(|done| !done.keeps_files()).map(|done| done.chunk)).await;
        let mut planned = together.clone();
        if !together.is_empty() {
            planned.splice(..0, done.iter().cloned().flat_map(Done::into_entries));
        }
        done.extend(self.publish(ledger, &before, changes, planned).await);

        self.step("recording");
        if done.is_empty() {
            together.retain(|entry| !matches!(entry, Entry::Feed(feed) if Some(feed) == ledger.feed()));
        }
        self.record(ledger, done, together).await
    }

    /// A row must never be served before its group's members are.
    async fn extend_mapping(&self, clustered: Option<Mapping>) -> Result<Option<Summary>> {
        let Some(Mapping { members, summary }) = clustered else { return Ok(None) };
        if let Target::Table(table) = &self.target {
            table.add_members(members);
            return Ok(Some(summary));
        }
        let job = self.job.mapping_job().expect("the job is clustered");
        self.step("mapping");
        let extend = async {
            let run = Run {
                supplied: &members,
                ..Run::new(&job, &[], Options { force: false, ..self.options }, &|_| {}).await?
            };
            let terms = Terms { is_brief: true, ..Terms::default() };
            let report = run.exclusively(&[Interval::ETERNITY], terms, async |run, session| run.load(session).await);
            report.await?.error().map_or(Ok(Some(summary)), Err)
        };
        extend.await.map_err(|error| error.context(&job.datasource))
    }
}
