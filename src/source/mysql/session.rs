//! One connection to MySQL, whose session is in UTC.

use std::sync::mpsc;
use std::time::Duration;

use mysql::prelude::Queryable;
use mysql::{Conn, DriverError, Opts, OptsBuilder};
use secrecy::ExposeSecret;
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
    /// Set once its `after` hook is owed.
    hooks: Option<(Hooks, Server)>,
}

impl Session {
    pub fn connect(database: &Server) -> Result<Self> {
        let url = database.url.expose_secret().replacen("mariadb:", "mysql:", 1);
        let (url, tls) = TlsOptions::take_from(&url, &database.folder)?;
        let options = Opts::from_url(&url).map_err(|error| Error::usage(format!("its URL cannot be read: {error}")))?;
        let ssl = tls.for_mysql().filter(|_| options.get_socket().is_none());
        let options = OptsBuilder::from_opts(options)
            .prefer_socket(false)
            .tcp_keepalive_time_ms(Some(60_000))
            .tcp_connect_timeout(Some(PATIENCE))
            .max_allowed_packet(Some(MOST_PACKET_BYTES))
            .init(vec![SETTINGS]);
        let connect = move || match Conn::new(options.clone().ssl_opts(ssl)) {
            Err(mysql::Error::DriverError(DriverError::TlsNotSupported)) if tls.mode() == SslMode::Prefer => {
                Conn::new(options)
            }
            connected => connected,
        };
        // The driver's own timeout covers only the socket, and not a server that accepts and then says nothing.
        let (connected, connection) = mpsc::channel();
        std::thread::spawn(move || connected.send(connect()).ok());
        let silent = |_| Error::unavailable(format!("MySQL did not answer within {PATIENCE:?}"));
        Ok(Self { connection: connection.recv_timeout(PATIENCE).map_err(silent)?.map_err(failure)?, hooks: None })
    }

    /// Runs the `before` hook and takes the snapshot. Gives the time before which every change is in it, and whether
    /// that takes open transactions into account.
    pub(super) fn begin(&mut self, database: &Server, hooks: &Hooks) -> Result<(i64, bool)> {
        self.hooks = Some((hooks.clone(), database.clone()));
        hooks.run_before(literal, |sql| self.execute(sql))?;
        let now = self.number("SELECT CAST(1000 * UNIX_TIMESTAMP(NOW(3)) AS SIGNED)")?;
        // Only a user with PROCESS sees this. Some releases give it in the server's zone, so the greater age counts.
        let ages = "SELECT MAX(GREATEST(TIMESTAMPDIFF(SECOND, trx_started, NOW()),
                                        TIMESTAMPDIFF(SECOND, trx_started, CONVERT_TZ(NOW(), '+00:00', 'SYSTEM')))) + 1
                    FROM information_schema.innodb_trx";
        let oldest = self.number(ages).ok();
        self.execute(
            "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
        )?;
        Ok((now - 1000 * oldest.unwrap_or_default().max(0), oldest.is_some()))
    }

    /// How far ahead of UTC the server's own zone is, in milliseconds.
    pub(super) fn server_offset(&mut self) -> Result<i64> {
        self.number("SELECT 1000 * TIMESTAMPDIFF(SECOND, NOW(), CONVERT_TZ(NOW(), '+00:00', @@global.time_zone))")
    }

    /// Null counts as zero.
    fn number(&mut self, query: &str) -> Result<i64> {
        Ok(self.connection.query_first::<Option<i64>, _>(query).map_err(failure)?.flatten().unwrap_or_default())
    }

    /// Fails if the last result has lost rows or values, of which the server only warns.
    pub(super) fn check_warnings(&mut self) -> Result<()> {
        const CUT_SHORT: [u16; 3] = [1260, 1301, 1931];
        let warnings: Vec<(String, u16, String)> = self.connection.query("SHOW WARNINGS").map_err(failure)?;
        match warnings.iter().find(|(_, code, _)| CUT_SHORT.contains(code)) {
            Some((_, _, warning)) => Err(Error::data(format!("MySQL cut the result short: {warning}"))
                .note("Raise group_concat_max_len or max_recursive_iterations in a `before` hook, or the server's max_allowed_packet.")),
            None => Ok(()),
        }
    }

    /// Whether a hook needs this connection once the read is over.
    pub(super) fn is_needed_afterwards(&self) -> bool {
        self.hooks.as_ref().is_some_and(|(hooks, _)| !hooks.is_empty())
    }

    pub fn execute(&mut self, sql: &str) -> Result<()> {
        // The driver's `query_drop` loses any error that comes after the first reply.
        let mut results = self.connection.query_iter(sql).map_err(failure)?;
        while let Some(mut rows) = results.iter() {
            rows.try_for_each(|row| row.map(drop)).map_err(failure)?;
        }
        Ok(())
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

pub fn failure(error: mysql::Error) -> Error {
    const READ_ONLY_TRANSACTION: u16 = 1792;
    const OUT_OF_RESOURCES: [u16; 2] = [1203, 1226];
    let mysql::Error::MySqlError(reply) = &error else {
        let message = format!("MySQL: {}", with_causes(&error));
        return if ["certificate", "SSL", "TLS", "Tls", "secure connection"].iter().any(|text| message.contains(text)) {
            Error::usage(message)
                .note("Check `ssl-mode` and `ssl-ca`. To be verified, a certificate must name the host.")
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
