//! Ends the transactions of runs that no longer hold a lease, and drops their shadow tables.
//!
//! Each transaction that writes first takes an advisory lock that names its table and its run. It records a task in the
//! ledger before it commits, which a fenced run cannot. So once its sessions are ended, such a run can change nothing.

use std::sync::atomic::Ordering;

use xxhash_rust::xxh3::xxh3_64;

use super::catalog::Described;
use super::{Link, Table};
use crate::error::Result;
use crate::postgres::text;

/// The second half of the lock that puts changes to a table's definition in order. No run has this tag.
const DEFINITION: u32 = 0;

/// A name as half of an advisory lock's key.
pub fn tag(name: &str) -> u32 {
    (xxh3_64(name.as_bytes()) >> 33) as u32 | 1
}

/// The comment that a shadow table has, up to its run's tag. Nothing without it is ever taken for one.
pub fn shadow_comment(table: &Described) -> String {
    format!("segmill is loading this for {}, in the run tagged ", table.name)
}

impl Table<'_> {
    pub(super) async fn begin(&self, link: &Link, table: &Described) -> Result<()> {
        self.has_written.store(true, Ordering::Relaxed);
        link.run(&format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL lock_timeout = {};
             SELECT set_config('synchronous_commit', 'local', true) WHERE current_setting('synchronous_commit') = 'off';
             SELECT pg_advisory_xact_lock_shared({}, {})",
            self.patience_millis(),
            tag(&table.quoted()),
            tag(&self.run)
        ))
        .await
    }

    /// Waits for any other run that is committing, and describes the table as that left it.
    pub(super) async fn take_turn(&self, link: &Link, table: &Described) -> Result<Described> {
        link.run(&format!("SELECT pg_advisory_xact_lock({}, {DEFINITION})", tag(&table.quoted()))).await?;
        table.beside(link, "").await
    }

    /// Zero would mean no limit.
    pub(super) fn patience_millis(&self) -> u128 {
        self.config.lock_timeout.as_millis().clamp(1, i32::MAX as u128)
    }

    /// To be called under a lease. `live` gives the runs that hold one, and is asked only after the leftovers are listed.
    pub async fn evict_all_but(&self, live: impl Future<Output = Result<Vec<String>>>) -> Result<()> {
        let (link, table) = self.open().await?;
        let (shadows, locks) = leftovers(&table);
        let tags = link
            .ask(&format!("SELECT tag FROM ({shadows}) AS shadows UNION SELECT tag FROM ({locks}) AS locks"))
            .await?;
        let live = if tags.is_empty() { Vec::new() } else { live.await? };
        let tags = tags.iter().flatten().filter_map(|tag| tag.parse().ok());
        for dead in tags.filter(|&own| live.iter().all(|run| tag(run) != own)) {
            self.evict(&link, &table, dead).await.map_err(|error| error.context("clearing up after an earlier run"))?;
        }
        Ok(())
    }

    /// What this cannot remove, the next run does.
    pub async fn tidy(&self) {
        if self.has_written.load(Ordering::Relaxed)
            && let Ok((link, table)) = self.open().await
        {
            self.evict(&link, &table, tag(&self.run)).await.ok();
        }
    }

    async fn evict(&self, link: &Link, table: &Described, run: u32) -> Result<()> {
        let (shadows, locks) = leftovers(table);
        let patience = format!("SET LOCAL lock_timeout = {}", self.patience_millis());
        // Getting the lock shows that they have ended.
        link.run(&format!(
            "{patience}; SELECT pg_terminate_backend(pid) FROM ({locks}) AS locks WHERE tag = '{run}';
             SELECT pg_advisory_xact_lock({}, {run})",
            tag(&table.quoted())
        ))
        .await?;
        for shadow in link.ask(&format!("SELECT name FROM ({shadows}) AS shadows WHERE tag = '{run}'")).await?.concat()
        {
            link.run(&format!("{patience}; DROP TABLE IF EXISTS {shadow}")).await?;
        }
        Ok(())
    }
}

/// Queries of the table's shadows, and of the sessions that are writing for it, each with its run's tag.
fn leftovers(table: &Described) -> (String, String) {
    let comment = text(&shadow_comment(table));
    let shadows = format!(
        "SELECT c.oid::regclass AS name, substr(description, length({comment}) + 1) AS tag
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (c.oid, c.tableoid, 0)
         WHERE nspname = {} AND NOT relispartition AND starts_with(description, {comment})",
        text(&table.schema)
    );
    let locks = format!(
        "SELECT pid, objid::text AS tag FROM pg_locks
         WHERE locktype = 'advisory' AND mode = 'ShareLock' AND objsubid = 2 AND classid = {}
           AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
        tag(&table.quoted())
    );
    (shadows, locks)
}
