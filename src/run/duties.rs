//! What must follow a change. A duty is recorded with the change, so it is still owed after a failure or a crash.

use tokio::task::block_in_place;

use super::{Options, Report, Run};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::job::{Database, Hooks, Job};
use crate::ledger::{Duty, Entry, Ledger};
use crate::schema::{Relation, Schema};
use crate::source;
use crate::superset::{Superset, Synced};
use crate::target::Target;

/// Syncs Superset whether or not that is owed.
pub async fn sync_superset(job: &Job, options: Options) -> Result<Synced> {
    let run = Run::new(job, &[], options, &|_| {}).await?;
    let mut ledger = run.open_ledger().await?;
    let newest = ledger.chunks().filter(|(_, chunk)| chunk.may_have_rows()).last().map(|(chunk, _)| chunk);
    let span = ledger.owed(Duty::Superset).map(|owed| owed.span).or(newest).unwrap_or(Interval::ALL);
    run.sync_superset(&mut ledger, span).await
}

impl Run<'_> {
    /// The entries that go with a change to this time.
    pub(super) fn duties(&self, span: Interval) -> Vec<Entry> {
        let has_hook = self.hooks().any(|(hooks, ..)| !hooks.on_change.is_empty());
        let duties = [has_hook.then_some(Duty::OnChange), self.job.superset.as_ref().map(|_| Duty::Superset)];
        duties.into_iter().flatten().map(|duty| Entry::Owed { duty, span }).collect()
    }

    pub(super) async fn do_duties(&self, ledger: &mut Ledger, report: &mut Report) {
        if let Some(owed) = ledger.owed(Duty::Superset).filter(|_| report.superset_error.is_none()) {
            self.step("syncing");
            let synced = match self.job.superset {
                Some(_) => self.sync_superset(ledger, owed.span).await.map(drop),
                None => self.pay(ledger, Duty::Superset, owed.record).await,
            };
            if let Err(error) = synced {
                self.warn(&format!(
                    "the load stands, but Superset is not synced, and the next run tries again: {error}"
                ));
                report.superset_error = Some(error.message);
            }
        }
        if let Some(owed) = ledger.owed(Duty::OnChange).filter(|_| report.afterwards.is_none()) {
            report.afterwards = match block_in_place(|| {
                self.hooks().try_for_each(|(hooks, database, schema)| {
                    source::run_hook("on_change", &hooks.on_change, &database, schema, owed.span)
                })
            }) {
                Ok(()) => self.pay(ledger, Duty::OnChange, owed.record).await.err(),
                Err(error) => Some(error.note("The load itself stands, and the next run tries the hook again.")),
            };
        }
    }

    /// The target's `after` hook runs however the run ended. A source's runs with its read.
    pub(super) fn run_after_hook(&self, outcome: Result<Report>) -> Result<Report> {
        let Some(table) = self.job.table() else { return outcome };
        let (database, span) = (Database::Postgres(table.server.clone()), Interval::span(self.named.iter().copied()));
        let hook = || {
            source::run_hook("after", &table.hooks.after, &database, &self.job.schema, span.unwrap_or(Interval::ALL))
        };
        match (outcome, block_in_place(hook)) {
            (Ok(report), Err(error)) if report.afterwards.is_none() => {
                Ok(Report { afterwards: Some(error.note("That undoes nothing that was loaded.")), ..report })
            }
            (outcome, _) => outcome,
        }
    }

    /// Those of each source, and then the target's.
    fn hooks(&self) -> impl Iterator<Item = (&Hooks, Database, &Schema)> {
        let sources = self
            .job
            .sources
            .iter()
            .filter_map(|source| source.sql().map(|sql| (&sql.hooks, sql.database.clone(), &source.schema)));
        sources.chain(
            self.job.table().map(|table| (&table.hooks, Database::Postgres(table.server.clone()), &self.job.schema)),
        )
    }

    /// Each table or view that analysts query, with its columns.
    pub(super) async fn relations(&self, span: Interval) -> Result<Vec<Relation>> {
        match &self.target {
            Target::Table(table) => table.relations().await,
            Target::Druid(druid) => Ok(vec![Relation {
                catalog: None,
                schema: "druid".to_owned(),
                name: self.job.datasource.clone(),
                columns: druid.columns(span).await?,
            }]),
        }
    }

    async fn sync_superset(&self, ledger: &mut Ledger, span: Interval) -> Result<Synced> {
        let config = self
            .job
            .superset
            .as_ref()
            .ok_or_else(|| Error::usage("the job has no [superset] table: add one, which may be empty"))?;
        let (superset, relations) = tokio::try_join!(Superset::log_in(config), self.relations(span))?;
        let synced = superset.sync(self.job, &relations).await?;
        if let Some(owed) = ledger.owed(Duty::Superset) {
            self.pay(ledger, Duty::Superset, owed.record).await?;
        }
        Ok(synced)
    }

    async fn pay(&self, ledger: &mut Ledger, duty: Duty, through: u64) -> Result<()> {
        self.commit(ledger, vec![Entry::Paid { duty, through }]).await
    }
}
