//! What surrounds every change: a lease, finishing what an earlier run left, and tidying up.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use super::Run;
use super::decide::{Change, Decisions};
use super::record::UNTOUCHED;
use super::report::Report;
use crate::druid::Rules;
use crate::error::Result;
use crate::interval::Interval;
use crate::job::Mode;
use crate::ledger::{self, Entry, Event, Holder, Ledger, Plan, Record, Terms};
use crate::stop;
use crate::target::Target;
use crate::version::{Cause, Version};

/// What a run has once its chunks are its own, and nothing is left under way in them.
pub struct Session {
    pub ledger: Ledger,
    pub rules: Rules,
    /// A replacement holds its chunks. Anything else depends on the whole datasource, and holds that.
    pub held: Vec<Interval>,
    /// Of an earlier run's rollback that had to be finished first.
    pub finished_rollback: Report,
}

impl Run<'_> {
    /// The chunks that are `to_serve` must not lie behind a drop rule.
    pub(super) async fn exclusively(
        mut self,
        to_serve: &[Interval],
        terms: Terms,
        work: impl AsyncFnOnce(&mut Self, &mut Session) -> Result<Report>,
    ) -> Result<Report> {
        self.step("checking");
        let wanted = if self.job.mode == Mode::Replace && !self.named.is_empty() {
            self.named.clone()
        } else {
            vec![Interval::ETERNITY]
        };
        let (mut ledger, rules) =
            stop::unless_stopped(async { tokio::try_join!(self.open_ledger(), self.target.check(to_serve)) }).await?;
        let lease = stop::unless_stopped(ledger.lease(&self.id, &wanted, self.job.lease, terms)).await?;
        let mut session = Session { ledger, rules, held: lease.chunks.clone(), finished_rollback: Report::default() };

        let outcome = stop::unless_stopped(async {
            // Unboxed, these futures are copied through so many frames that a thread's stack can overflow.
            Box::pin(self.clear_the_way()).await?;
            Box::pin(self.recover(&mut session)).await?;
            let mut report = Box::pin(work(&mut self, &mut session)).await?;
            Box::pin(self.do_duties(&mut session.ledger, &mut report)).await;
            Ok(report)
        })
        .await;

        tokio::join!(self.uploads.discard(|_| true), self.target.tidy());
        let outcome = self.run_after_hook(outcome);
        lease.release().await;
        let state = match self.has_begun_publishing.into_inner() {
            true => "Publishing had begun, and may still take effect. The next run finishes it.",
            false => UNTOUCHED,
        };
        let seconds = self.watch.into_inner().expect("no holder panics").finish();
        outcome
            .map(|report| Report { seconds, ..report })
            .map_err(|error| if error.message.ends_with(state) { error } else { error.note(state) })
    }

    async fn clear_the_way(&self) -> Result<()> {
        match &self.target {
            Target::Druid(druid) => druid.begin().await,
            Target::Table(table) => {
                let live = async {
                    let holders = ledger::holders(&self.store, &self.job.home()).await?;
                    Ok(holders.into_iter().filter(Holder::is_live).map(|holder| holder.run).collect())
                };
                table.evict_all_but(live).await
            }
        }
    }

    async fn recover(&mut self, Session { ledger, held, finished_rollback, .. }: &mut Session) -> Result<()> {
        let spans = Interval::union(held.iter().copied());
        let ours = || ledger.chunks().filter(|(chunk, _)| chunk.without(&spans) != [*chunk]).map(|(_, state)| state);
        let tasks: BTreeSet<String> = ours().flat_map(|chunk| chunk.open_tasks.clone()).collect();
        let plans: BTreeSet<u64> = ours().filter_map(|chunk| chunk.plan).collect();
        if tasks.is_empty() && plans.is_empty() {
            return Ok(());
        }
        self.step("recovering");
        if let Some(druid) = self.target.druid() {
            druid.settle(tasks).await?;
        }
        for (number, Record { run, at, event }) in ledger.read_records(plans).await? {
            let Event::Plan(mut plan) = event else { continue };
            let planned = plan.versions.len();
            let is_ours = |chunk: Interval| {
                chunk.without(&spans).is_empty() && ledger.chunk(chunk).is_some_and(|chunk| chunk.plan == Some(number))
            };
            plan.versions.retain(|version| is_ours(version.chunk()));
            let chunks: Vec<Interval> = plan.versions.iter().map(|version| version.chunk()).collect();
            if !chunks.is_empty() && (plan.together.is_empty() || chunks.len() == planned) {
                // The record bears the time at which those rows were read.
                let began = std::mem::replace(&mut self.began, at);
                let is_rollback = matches!(plan.versions[0].cause, Cause::Rollback(_));
                let report = self.finish(ledger, &run, plan).await?;
                if is_rollback && report.error().is_none() {
                    finished_rollback.absorb(report);
                }
                self.began = began;
            }
            // What could not be finished stays unverified, so the load that follows publishes it anew.
            let left =
                chunks.into_iter().filter(|&chunk| ledger.chunk(chunk).is_some_and(|chunk| chunk.plan.is_some()));
            self.commit(ledger, left.map(Entry::Abandoned).collect::<Vec<_>>()).await?;
        }
        self.has_begun_publishing.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Verifies and records what a plan's run did publish. The rest is published too if they belong together.
    async fn finish(&self, ledger: &mut Ledger, run: &str, plan: Plan) -> Result<Report> {
        let tasks = |chunk| {
            ledger
                .chunk(chunk)
                .into_iter()
                .flat_map(|chunk| &chunk.open_tasks)
                .filter(|task| task.contains(run))
                .collect()
        };
        let versions: Vec<_> = plan.versions.iter().map(|version| (&version.staged, tasks(version.chunk()))).collect();
        let (before, landed) = match self.target.druid() {
            Some(druid) => druid.resume(run, &versions).await?,
            None => Default::default(),
        };
        // A transaction that was about to commit may have. Publishing it again is right either way.
        let may_have_committed = self.target.druid().is_none() && versions.iter().any(|(_, tasks)| !tasks.is_empty());
        let mut current = ledger.current(&versions.iter().map(|(staged, _)| staged.chunk).collect::<Vec<_>>()).await?;
        let wants_all = may_have_committed || !plan.together.is_empty();
        let wanted = plan.versions.into_iter().filter(|version| wants_all || landed.contains(&version.chunk()));
        let change = |version: Version| Change {
            previous: current.remove(&version.chunk()).filter(|_| version.replaced.is_empty()),
            has_landed: landed.contains(&version.chunk()),
            version,
        };
        let changes: Vec<Change> = wanted.map(change).collect();
        if changes.is_empty() {
            return Ok(Report::default());
        }
        let decisions = Decisions { done: Vec::new(), changes, before };
        let report = self.carry_out(ledger, decisions, plan.together).await;
        match report.error() {
            None => self.warn(&format!("run {run} ended before it had recorded its load, which is now finished")),
            Some(error) => self.warn(&format!("run {run} left a load that could not be finished: {error}")),
        }
        Ok(report)
    }
}
