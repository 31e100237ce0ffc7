//! One connection, which reads in a read-only transaction.

use chrono_tz::Tz;
use tokio::runtime::Runtime;
use tokio_postgres::Client;

use super::literal;
use crate::error::{Error, Result};
use crate::job::Server;
use crate::postgres::{self, failure, identity};
use crate::source::Settled;
use crate::source::hooks::Hooks;

/// Any transaction that the next snapshot misses is open now, or begins later, or has not reached this replica.
const CLOCKS: &str = "
    SELECT floor(1000 * extract(epoch FROM least(
               now(), min(xact_start) FILTER (WHERE backend_type <> 'autovacuum worker'),
               CASE WHEN pg_is_in_recovery() THEN pg_last_xact_replay_timestamp() END)))::bigint,
           ARRAY(SELECT l.pid || ' ' || virtualxid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
                 WHERE virtualxid = virtualtransaction AND a.datname = current_database()
                   AND a.usesysid IS NOT NULL AND a.state IS NULL),
           (SELECT 1000 * extract(epoch FROM timezone(reset_val, now()) - timezone('UTC', now()))::bigint
            FROM pg_settings WHERE name = 'TimeZone')
    FROM pg_stat_activity WHERE datname = current_database()";

pub struct Session {
    pub client: Client,
    /// The socket is read on the thread that decodes it, which saves a hand-over for every few rows.
    runtime: Runtime,
    /// Set once its `after` hook is owed.
    hooks: Option<(Hooks, Server)>,
    zone: Tz,
}

impl Session {
    pub fn connect(database: &Server, zone: Tz) -> Result<Self> {
        Self::try_connecting(database, zone, 3)
    }

    fn try_connecting(database: &Server, zone: Tz, tries: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::unavailable)?;
        let client = runtime.block_on(postgres::connect(database, tries))?;
        Ok(Self { client, runtime, hooks: None, zone })
    }

    /// Runs the `before` hook, and takes a new snapshot. Also gives how far ahead of UTC the server's own zone is.
    pub fn begin(database: &Server, zone: Tz, hooks: &Hooks) -> Result<(Self, Settled, i64)> {
        let mut session = Self::connect(database, zone)?;
        session.hooks = Some((hooks.clone(), database.clone()));
        hooks.run_before(literal, |sql| session.execute(sql))?;
        let row = session.run(session.client.query_typed_one(CLOCKS, &[])).map_err(failure)?;
        session.read_only("").map(|()| (session, Settled { until: row.get(0), unseen: row.get(1) }, row.get(2)))
    }

    pub fn join(database: &Server, zone: Tz, snapshot: &str) -> Result<Self> {
        let session = Self::try_connecting(database, zone, 0)?;
        session.read_only(&format!("SET TRANSACTION SNAPSHOT {};", postgres::text(snapshot))).map(|()| session)
    }

    fn read_only(&self, snapshot: &str) -> Result<()> {
        // In the job's zone, a query's own time arithmetic gives the same answer on every server.
        let settings = format!(
            "SET LOCAL TimeZone = '{}'; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres",
            self.zone
        );
        // A policy must not hide rows unnoticed, unless the user or the role asks for that.
        let policies = "SELECT set_config(name, 'off', true) FROM pg_settings
                        WHERE name = 'row_security' AND source NOT IN ('client', 'user', 'database user', 'session')";
        self.batch(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {snapshot} {settings}; {policies}"))
    }

    /// Runs a hook, in the job's zone.
    pub fn execute(&self, sql: &str) -> Result<()> {
        self.batch(&format!("SET TimeZone = '{}'", self.zone)).and_then(|()| self.batch(sql))
    }

    pub fn batch(&self, sql: &str) -> Result<()> {
        self.run(self.client.batch_execute(sql)).map_err(failure)
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    /// Fails if a table that this session has used was truncated, rewritten or replaced since its snapshot.
    ///
    /// PostgreSQL shows such a table as empty. `pg_class` is read as of the snapshot, and the functions see the present.
    pub async fn check_tables(&self) -> Result<()> {
        let query = "
            SELECT l.relation::regclass::text FROM pg_locks l LEFT JOIN pg_class c ON c.oid = l.relation
            WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND l.relation >= 16384
              AND pg_index_has_property(l.relation, 'clusterable') IS NULL
              AND (c.oid IS NULL OR c.relfilenode <> pg_relation_filenode(c.oid))";
        match self.client.query_typed(query, &[]).await.map_err(failure)?.first().map(|row| row.get::<_, String>(0)) {
            Some(table) => {
                Err(Error::unavailable(format!("`{table}` was truncated or rewritten during the read: run again")))
            }
            None => Ok(()),
        }
    }

    /// The [`identity`] of each table that this transaction has used.
    pub async fn tables_used(&self) -> Result<Vec<String>> {
        let table = identity("relation");
        let locks = format!("SELECT {table} FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'");
        Ok(self.client.query_typed(&locks, &[]).await.map_err(failure)?.iter().map(|row| row.get(0)).collect())
    }

    /// It can be joined for as long as this session lasts.
    pub fn export_snapshot(&self) -> Result<String> {
        Ok(self.run(self.client.query_one("SELECT pg_export_snapshot()", &[])).map_err(failure)?.get(0))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some((hooks, database)) = self.hooks.take().filter(|(hooks, _)| !hooks.is_empty()) else { return };
        let fresh = self.batch("ROLLBACK").is_err().then(|| Self::connect(&database, self.zone));
        hooks.run_after(literal, |sql| match &fresh {
            Some(fresh) => fresh.as_ref().map_err(Error::clone)?.execute(sql),
            None => self.execute(sql),
        });
    }
}
