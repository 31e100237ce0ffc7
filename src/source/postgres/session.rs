//! One connection, which reads in a read-only transaction.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use chrono_tz::Tz;
use secrecy::ExposeSecret;
use tokio::runtime::Runtime;
use tokio_postgres::config::{Host, SslMode, SslNegotiation};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Client, Config};

use super::bundle::Bundler;
use super::literal;
use crate::error::{Error, Result, with_causes};
use crate::job::Server;
use crate::source::hooks::Hooks;
use crate::source::tls::TlsOptions;

pub struct Session {
    pub client: Client,
    /// For a new snapshot: the server's clock, or the start of its oldest visible transaction, just before.
    pub settled_until: Option<i64>,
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
        let (url, tls) = TlsOptions::take_from(database.url.expose_secret(), &database.folder)?;
        let mut config: Config = url.parse().map_err(|error| Error::usage(with_causes(&error)))?;
        config.ssl_mode(tls.mode()).keepalives_idle(Duration::from_mins(1));
        let patience = config.get_connect_timeout().copied().unwrap_or(Duration::from_secs(10));
        config.connect_timeout(patience);
        config.application_name(config.get_application_name().unwrap_or("segmill").to_owned());
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        let is_tcp =
            !config.get_hosts().is_empty() && config.get_hosts().iter().all(|host| matches!(host, Host::Tcp(_)));
        if is_tcp && config.get_ssl_negotiation() == SslNegotiation::Postgres {
            config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
        } else if is_tcp {
            return Err(Error::usage("sslnegotiation=direct is not supported: leave it out"));
        } else if tls.mode() == SslMode::Prefer {
            config.ssl_mode(SslMode::Disable);
        }
        let connector = Bundler { mode: tls.mode(), tls: tls.connector()?, host: String::new() };

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::unavailable)?;
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_jitter().with_max_times(tries);
        // The driver's own timeout covers only the socket, and not a server that accepts and then says nothing.
        let connect = async || match tokio::time::timeout(
            patience * config.get_hosts().len().max(1) as u32,
            config.connect(connector.clone()),
        )
        .await
        {
            Ok(connected) => connected.map_err(failure),
            Err(_) => Err(Error::unavailable(format!("PostgreSQL did not answer within {patience:?}"))),
        };
        let (client, connection) = runtime.block_on(connect.retry(backoff).when(Error::is_passing))?;
        runtime.spawn(connection);
        Ok(Self { client, settled_until: None, runtime, hooks: None, zone })
    }

    /// Runs the `before` hook, and takes a new snapshot.
    pub fn begin(database: &Server, zone: Tz, hooks: &Hooks) -> Result<Self> {
        let mut session = Self::connect(database, zone)?;
        session.hooks = Some((hooks.clone(), database.clone()));
        hooks.run_before(literal, |sql| session.execute(sql))?;
        // Any transaction that the snapshot misses is open now, or begins later.
        let oldest =
            "SELECT floor(1000 * extract(epoch FROM least(now(), min(xact_start))))::bigint FROM pg_stat_activity
                      WHERE datname = current_database() AND backend_type <> 'autovacuum worker'";
        session.settled_until = Some(session.run(session.client.query_typed_one(oldest, &[])).map_err(failure)?.get(0));
        session.read_only("").map(|()| session)
    }

    pub fn join(database: &Server, zone: Tz, snapshot: &str) -> Result<Self> {
        let session = Self::try_connecting(database, zone, 0)?;
        session.read_only(&format!("SET TRANSACTION SNAPSHOT '{}';", snapshot.replace('\'', "''"))).map(|()| session)
    }

    fn read_only(&self, snapshot: &str) -> Result<()> {
        // In the job's zone, a query's own time arithmetic gives the same answer on every server.
        let settings = format!(
            "SET LOCAL TimeZone = '{}'; SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres",
            self.zone
        );
        self.batch(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {snapshot} {settings}"))
    }

    /// Runs a hook, in the job's zone.
    pub fn execute(&self, sql: &str) -> Result<()> {
        self.batch(&format!("SET TimeZone = '{}'", self.zone)).and_then(|()| self.batch(sql))
    }

    fn batch(&self, sql: &str) -> Result<()> {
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

pub fn failure(error: tokio_postgres::Error) -> Error {
    let Some(reply) = error.as_db_error() else {
        let message = format!("PostgreSQL: {}", with_causes(&error));
        let is_setup =
            ["invalid configuration", "certificate", "does not support TLS"].iter().any(|text| message.contains(text));
        return if is_setup { Error::usage(message) } else { Error::unavailable(message) };
    };
    let message = format!("PostgreSQL: {}", describe(reply));
    // The classes are those of "PostgreSQL Error Codes" in its manual.
    match &reply.code().code()[..2] {
        "0A" | "28" | "3D" | "3F" | "42" => Error::usage(message),
        _ if *reply.code() == SqlState::READ_ONLY_SQL_TRANSACTION => {
            Error::usage(message).note("Only hooks may write.")
        }
        "21" | "22" | "P0" => Error::data(message),
        _ => Error::unavailable(message),
    }
}

fn describe(reply: &DbError) -> String {
    [Some(reply.message()), reply.detail(), reply.hint()].into_iter().flatten().collect::<Vec<_>>().join(". ")
}
