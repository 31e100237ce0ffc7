//! What must follow a change. A duty is recorded with the change, so it is still owed after a crash.

use tokio::task::block_in_place;

use super::Run;
use crate::error::Result;
use crate::interval::Interval;
use crate::ledger::{Duty, Entry, Ledger};
use crate::source;

impl Run<'_> {
    /// The entries that go with a change to this time.
    pub(super) fn duties(&self, span: Interval) -> Vec<Entry> {
        let has_hook =
            self.job.sources.iter().filter_map(|source| source.sql()).any(|sql| !sql.hooks.on_change.is_empty());
        has_hook.then_some(Entry::Owed { duty: Duty::OnChange, span }).into_iter().collect()
    }

    pub(super) async fn do_duties(&self, ledger: &mut Ledger) -> Result<()> {
        let Some(owed) = ledger.owed(Duty::OnChange) else { return Ok(()) };
        block_in_place(|| self.job.sources.iter().try_for_each(|source| source::run_on_change(source, owed.span)))
            .map_err(|error| error.note("The load itself stands, and the next run tries the hook again."))?;
        let paid = Entry::Paid { duty: Duty::OnChange, through: owed.record };
        self.commit(ledger, vec![paid]).await
    }
}
