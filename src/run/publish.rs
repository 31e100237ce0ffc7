//! Publishes changed chunks. The plan is in the ledger first, so that another run can finish it.

use std::sync::atomic::Ordering;

use super::Run;
use super::decide::Change;
use super::record::UNTOUCHED;
use super::report::{Done, Ending};
use crate::error::{Error, Result};
use crate::interval::Interval;
use crate::ledger::{Entry, Event, Ledger, Plan};
use crate::progress;
use crate::stage;
use crate::target::{Survey, Table, Target};
use crate::transform::Sink;
use crate::version::{Staged, Version};

impl Run<'_> {
    pub(super) async fn publish(
        &self,
        ledger: &mut Ledger,
        before: &Survey,
        changes: Vec<Change>,
        together: Vec<Entry>,
    ) -> Vec<Done> {
        let chunks: Vec<Interval> = changes.iter().map(|change| change.version.chunk()).collect();
        let are_one = !together.is_empty();
        let published = async {
            if changes.iter().any(|change| !change.has_landed) {
                self.step("publishing");
                self.has_begun_publishing.store(true, Ordering::Relaxed);
                let versions = changes.iter().map(|change| change.version.clone()).collect();
                self.append(ledger, Event::Plan(Plan { versions, together })).await?;
            }
            match &self.target {
                _ if changes.is_empty() => Ok(Vec::new()),
                Target::Druid(druid) => Box::pin(self.overshadow(druid, ledger, before, changes, are_one)).await,
                Target::Table(table) => Box::pin(self.transact(table, ledger, changes)).await,
            }
        };
        let failed = |error: Error| chunks.iter().map(|&chunk| Done::failed(chunk, error.clone())).collect();
        published.await.unwrap_or_else(failed)
    }

    /// PostgreSQL's rows are verified before anyone can see them, and every chunk changes or none does.
    async fn transact(&self, table: &Table<'_>, ledger: &mut Ledger, changes: Vec<Change>) -> Result<Vec<Done>> {
        let versions: Vec<&Staged> = changes.iter().map(|change| &change.version.staged).collect();
        let read = |staged: &Staged, sink: Sink| {
            staged
                .files
                .iter()
                .try_for_each(|file| stage::read(&self.uploads, staged, file, self.job.schema.fields(), sink))
        };
        let mut task = None;
        let journal = async |chunks| Ok(task.insert(self.announce(ledger, chunks).await?).clone());
        let mut marks = match table.publish(&versions, &read, journal).await {
            Ok(marks) => marks,
            Err(error) if table.may_have_committed() => {
                return Err(error.note("Whether it was committed is not known. The next run finishes it."));
            }
            // The user is told that nothing changed, so no later run may finish it.
            Err(error) => {
                let abandoned = versions.iter().map(|staged| Entry::Abandoned(staged.chunk));
                self.commit(ledger, task.map(Entry::Void).into_iter().chain(abandoned).collect()).await?;
                return Err(error.note(UNTOUCHED));
            }
        };
        let done = |Change { version, .. }| {
            let chunk = version.chunk();
            Done { chunk, ending: Ending::Published(Version { mark: marks.remove(&chunk), ..version }) }
        };
        Ok(changes.into_iter().map(done).collect())
    }

    pub(super) async fn announce(&self, ledger: &mut Ledger, chunks: Vec<Interval>) -> Result<String> {
        let id = format!("segmill_{}_{}_{}", self.job.datasource, self.id, ledger.records() + 1);
        self.append(ledger, Event::Task { id: id.clone(), chunks }).await?;
        if self.target.druid().is_some() {
            (self.progress)(progress::Event::Task(&id));
        }
        Ok(id)
    }
}
