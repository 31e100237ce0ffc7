//! What reading and writing PostgreSQL share: connecting, quoting, and what its errors mean.

mod bundle;

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use secrecy::ExposeSecret;
use tokio_postgres::config::{Host, SslMode, SslNegotiation};
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::{Client, Config};

use bundle::Bundler;
pub use bundle::unbundle;

use crate::error::{Error, Result, with_causes};
use crate::job::Server;
use crate::schema::quote;
use crate::tls::TlsOptions;

/// How binary COPY begins.
pub const SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
/// PostgreSQL counts from 2000-01-01.
pub const EPOCH_DAYS: i32 = 10_957;
pub const EPOCH_MICROS: i64 = EPOCH_DAYS as i64 * 86_400_000_000;

/// The connection is driven by the runtime that this is called on.
pub async fn connect(database: &Server, retries: usize) -> Result<Client> {
    let (url, tls) = TlsOptions::take_from(database.url.expose_secret(), &database.folder)?;
    let mut config: Config = url.parse().map_err(|error| Error::usage(with_causes(&error)))?;
    config.ssl_mode(tls.mode()).keepalives_idle(Duration::from_mins(1));
    let patience = config.get_connect_timeout().copied().unwrap_or(Duration::from_secs(10));
    config.connect_timeout(patience);
    config.application_name(config.get_application_name().unwrap_or("segmill").to_owned());
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    let is_tcp = !config.get_hosts().is_empty() && config.get_hosts().iter().all(|host| matches!(host, Host::Tcp(_)));
    if is_tcp && config.get_ssl_negotiation() == SslNegotiation::Postgres {
        config.ssl_mode(SslMode::Require).ssl_negotiation(SslNegotiation::Direct);
    } else if is_tcp {
        return Err(Error::usage("sslnegotiation=direct is not supported: leave it out"));
    } else if tls.mode() == SslMode::Prefer {
        config.ssl_mode(SslMode::Disable);
    }
    let connector = Bundler { mode: tls.mode(), tls: tls.connector()?, host: String::new() };

    let backoff =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_jitter().with_max_times(retries);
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
    let (client, connection) = connect.retry(backoff).when(Error::is_passing).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Reads a name as SQL would, or failing that exactly as it is written. The result is safe to put in a statement.
pub async fn resolve_table(client: &Client, name: &str) -> Result<String> {
    let exact = name.split('.').map(quote).collect::<Vec<_>>().join(".");
    let is_sql = name.contains('"') || name.chars().all(|c| c.is_alphanumeric() || "_.$".contains(c));
    let query = "SELECT coalesce(to_regclass($1), to_regclass($2))::text";
    let row = client.query_one(query, &[&if is_sql { name } else { &exact }, &exact]).await.map_err(failure)?;
    row.get::<_, Option<String>>(0).ok_or_else(|| {
        Error::usage(format!("there is no table or view `{name}`; for one outside the search path, write schema.table"))
    })
}

/// An expression that names a table alike through every URL that leads to it.
pub fn identity(oid: &str) -> String {
    format!("concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), {oid})")
}

/// A string as a literal, whatever `standard_conforming_strings` says.
pub fn text(value: &str) -> String {
    format!("E'{}'", value.replace('\\', "\\\\").replace('\'', "''"))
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
        "42" if message.contains("row-level security") => Error::usage(message).note(
            "Use a role with BYPASSRLS. To read just the rows that the policies allow, run ALTER ROLE … SET row_security = on.",
        ),
        "0A" | "28" | "2B" | "3D" | "3F" | "42" => Error::usage(message),
        _ if *reply.code() == SqlState::PROGRAM_LIMIT_EXCEEDED => Error::data(message),
        _ if *reply.code() == SqlState::READ_ONLY_SQL_TRANSACTION => {
            Error::usage(message).note("Only hooks may write.")
        }
        "21" | "22" | "23" | "P0" => Error::data(message),
        _ => Error::unavailable(message),
    }
}

fn describe(reply: &DbError) -> String {
    [Some(reply.message()), reply.detail(), reply.hint()].into_iter().flatten().collect::<Vec<_>>().join(". ")
}
