//! Where things are, as `segmill.toml` gave it.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
use url::Url;

#[derive(Debug, Clone)]
pub enum Location {
    Folder(PathBuf),
    S3(Bucket),
}

#[derive(Debug, Clone, Default)]
pub struct Bucket {
    pub name: String,
    /// Empty, or ending in `/`.
    pub prefix: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// An access key id and its secret. Without them, the usual AWS chain applies.
    pub keys: Option<(String, SecretString)>,
}

#[derive(Debug, Clone)]
pub struct DruidConfig {
    pub overlord: Url,
    pub coordinator: Url,
    pub broker: Url,
    pub auth: Option<Auth>,
    pub ca_file: Option<PathBuf>,
    pub deep_storage: Option<Location>,
    /// How many subtasks the indexer engine may run at once.
    pub workers: Option<NonZeroUsize>,
    /// How long published segments may take to be served.
    pub load_timeout: Duration,
    /// How long to try for a lock that another task holds.
    pub lock_timeout: Duration,
    pub store_access: StoreAccess,
}

#[derive(Debug, Clone)]
pub enum Auth {
    Basic { username: String, password: Option<SecretString> },
    Bearer(SecretString),
}

#[derive(Debug, Clone)]
pub enum Database {
    Postgres(Server),
    MySql(Server),
    Sqlite(PathBuf),
}

#[derive(Debug, Clone)]
pub struct Server {
    pub name: String,
    pub url: SecretString,
    /// The most connections that a run may open.
    pub connections: Option<NonZeroUsize>,
    /// What paths in the URL are relative to.
    pub folder: PathBuf,
}

#[derive(Debug, Clone)]
pub struct SupersetConfig {
    pub url: Url,
    pub username: String,
    pub password: SecretString,
    /// Who checks the password: `db` or `ldap`.
    pub provider: String,
    /// Superset's name for Druid.
    pub database: String,
    pub ca_file: Option<PathBuf>,
}

/// How Druid's workers get at staged files on S3. No secret goes into a task.
#[derive(Debug, Clone, Default)]
pub struct StoreAccess {
    pub role: Option<String>,
    /// The names of the workers' environment variables that hold a key's id and its secret.
    pub variables: Option<[String; 2]>,
}
