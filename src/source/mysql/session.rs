//! One connection to MySQL, whose session is in UTC.

use std::time::Duration;

use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Opts, OptsBuilder};
use secrecy::ExposeSecret;
use tokio::runtime::Runtime;
use tokio_postgres::config::SslMode;

use super::literal;
use crate::error::{Error, Result, with_causes};
use crate::job::Server;
use crate::source::hooks::Hooks;
use crate::tls::TlsOptions;

const PATIENCE: Duration = Duration::from_secs(10);
/// The protocol's own limit. The driver would apply the server's, which is for what it is sent, to rows as well.
const MOST_PACKET_BYTES: usize = 1 << 30;
/// The server converts every string, whatever its collation. It must wait for a reader that is busy, and cut no result short.
const SETTINGS: &str =
    "SET NAMES utf8mb4, time_zone = '+00:00', net_write_timeout = 3600, sql_select_limit = 18446744073709551615";

pub struct Session {
    pub(super) connection: Conn,
    pub(super) runtime: Runtime,
    /// Set once its `after` hook is owed.
    hooks: Option<(Hooks, Server)>,
}

impl Session {
    pub fn connect(database: &Server) -> Result<Self> {
        let url = database.url.expose_secret().replacen("mariadb:", "mysql:", 1);
        let (url, tls) = TlsOptions::take_from(&url, &database.folder)?;
        let options = Opts::from_url(&url).map_err(|error| Error::usage(format!("its URL cannot be read: {error}")))?;
        // The driver would ask for TLS on a socket too, and then go on without it.
        let ssl = tls.for_mysql().filter(|_| options.socket().is_none());
        let options = OptsBuilder::from_opts(options)
            .prefer_socket(false)
            .tcp_keepalive(Some(Duration::from_mins(1)))
            .max_allowed_packet(Some(MOST_PACKET_BYTES))
            .init(vec![SETTINGS]);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::unavailable)?;
        let connect = async {
            match Conn::new(options.clone().ssl_opts(ssl)).await {
                Err(mysql_async::Error::Driver(DriverError::NoClientSslFlagFromServer))
                    if tls.mode() == SslMode::Prefer =>
                {
                    Conn::new(options).await
                }
                connected => connected,
            }
        };
        let silent = |_| Error::unavailable(format!("MySQL did not answer within {PATIENCE:?}"));
        let connection = runtime
            .block_on(async { tokio::time::timeout(PATIENCE, connect).await })
            .map_err(silent)?
            .map_err(failure)?;
        Ok(Self { connection, runtime, hooks: None })
    }

    /// Runs the `before` hook and takes the snapshot. Gives the time before which every visible change is in it.
    pub(super) fn begin(&mut self, database: &Server, hooks: &Hooks) -> Result<i64> {
        self.hooks = Some((hooks.clone(), database.clone()));
        hooks.run_before(literal, |sql| self.execute(sql))?;
        let mut number =
            |sql: &str| self.runtime.block_on(self.connection.query_first::<Option<i64>, _>(sql)).map(Option::flatten);
        let now = number("SELECT CAST(1000 * UNIX_TIMESTAMP(NOW(3)) AS SIGNED)").map_err(failure)?.unwrap_or_default();
        // Only a user with PROCESS sees this. Some releases give it in the server's zone, so the greater age counts.
        let ages = "SELECT MAX(GREATEST(TIMESTAMPDIFF(SECOND, trx_started, NOW()),
                                        TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), '+00:00', 'SYSTEM')))) + 1
                    FROM information_schema.innodb_trx";
        let oldest = number(ages).ok().flatten().unwrap_or_default().max(0);
        self.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
        )?;
        Ok(now - 1000 * oldest)
    }

    /// How far ahead of UTC the server's own zone is, in milliseconds.
    pub(super) fn server_offset(&mut self) -> Result<i64> {
        let query = "SELECT 1000 * TIMESTAMPDIFF(SECOND, NOW(), CONVERT_TZ(NOW(), '+00:00', @@global.time_zone))";
        Ok(self
            .runtime
            .block_on(self.connection.query_first::<Option<i64>, _>(query))
            .map_err(failure)?
            .flatten()
            .unwrap_or_default())
    }

    /// Fails if the last result has lost rows or values, of which the server only warns.
    pub(super) fn check_warnings(&mut self) -> Result<()> {
        const CUT_SHORT: [u16; 3] = [1260, 1301, 1931];
        let warnings: Vec<(String, u16, String)> =
            self.runtime.block_on(self.connection.query("SHOW WARNINGS")).map_err(failure)?;
        match warnings.iter().find(|(_, code, _)| CUT_SHORT.contains(code)) {
            Some((_, _, warning)) => Err(Error::data(format!("MySQL cut the result short: {warning}"))
                .note("Raise group_concat_max_len or max_recursive_iterations in a `before` hook, or the server's max_allowed_packet.")),
            None => Ok(()),
        }
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        self.runtime.block_on(self.connection.query_drop(sql)).map_err(failure)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some((hooks, database)) = self.hooks.take().filter(|(hooks, _)| !hooks.is_empty()) else { return };
        let mut fresh = self.execute("ROLLBACK").is_err().then(|| Self::connect(&database));
        hooks.run_after(literal, |sql| match &mut fresh {
            Some(fresh) => fresh.as_mut().map_err(|error| error.clone())?.execute(sql),
            None => self.execute(sql),
        });
    }
}

pub fn failure(error: mysql_async::Error) -> Error {
    const READ_ONLY_TRANSACTION: u16 = 1792;
    const OUT_OF_RESOURCES: [u16; 2] = [1203, 1226];
    let mysql_async::Error::Server(reply) = &error else {
        let message = format!("MySQL: {}", with_causes(&error));
        return if ["certificate", "SSL"].iter().any(|text| message.contains(text)) {
            Error::usage(message).note("Check `ssl-mode` and `ssl-ca`. A certificate must be X.509 version 3, and name the host to be verified.")
        } else {
            Error::unavailable(message)
        };
    };
    let message = format!("MySQL: {}", reply.message);
    match reply.state.get(..2).unwrap_or_default() {
        _ if reply.code == READ_ONLY_TRANSACTION => Error::usage(message).note("Only hooks may write."),
        "0A" | "28" | "3D" | "42" if !OUT_OF_RESOURCES.contains(&reply.code) => Error::usage(message),
        "21" | "22" => Error::data(message),
        _ => Error::unavailable(message),
    }
}
