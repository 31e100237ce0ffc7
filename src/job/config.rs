//! `segmill.toml`: the store, Druid and the databases.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::connections::{Auth, Bucket, Database, DruidConfig, Location, Server, StoreAccess, SupersetConfig};
use super::toml_file::{TextOr, TomlFile, read_text};
use crate::error::{Error, Result};

const FILE_NAME: &str = "segmill.toml";

type Text = Spanned<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ConfigFile {
    store: Option<Spanned<StoreTable>>,
    druid: Option<Spanned<DruidTable>>,
    #[serde(default)]
    databases: BTreeMap<String, DatabaseTable>,
    superset: Option<SupersetTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SupersetTable {
    url: Text,
    username: Text,
    password: Text,
    provider: Option<Text>,
    database: Option<Text>,
    ca_file: Option<Text>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoreTable {
    url: Option<Text>,
    endpoint: Option<Text>,
    region: Option<Text>,
    access_key_id: Option<Text>,
    secret_access_key: Option<Text>,
    lease: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DruidTable {
    url: Option<Text>,
    overlord: Option<Text>,
    coordinator: Option<Text>,
    broker: Option<Text>,
    username: Option<Text>,
    password: Option<Text>,
    token: Option<Text>,
    ca_file: Option<Text>,
    deep_storage: Option<Spanned<TextOr<StoreTable>>>,
    workers: Option<NonZeroUsize>,
    load_timeout: Option<Text>,
    lock_timeout: Option<Text>,
    store_role: Option<Text>,
    store_key_variables: Option<[String; 2]>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DatabaseTable {
    url: Text,
    connections: Option<NonZeroUsize>,
}

pub struct Config {
    file: TomlFile,
    written: ConfigFile,
}

impl Config {
    pub fn find(job: &Path, given: Option<&Path>) -> Result<Self> {
        let starts = [std::path::absolute(job).ok(), std::env::current_dir().ok()];
        let mut near = starts.iter().flatten().flat_map(|start| start.ancestors()).map(|folder| folder.join(FILE_NAME));
        let path = given.map(Path::to_owned).or_else(|| near.find(|path| path.is_file())).ok_or_else(|| {
            Error::usage(format!(
                "found no {FILE_NAME} in or above the job's folder or the current one: create it, or pass --config"
            ))
        })?;
        let file = TomlFile::new(&path, read_text(&path)?, true);
        Ok(Self { written: file.parse()?, file })
    }

    pub fn database(&self, name: &str) -> Result<Option<Database>> {
        let Some(table) = self.written.databases.get(name) else { return Ok(None) };
        let url = self.expand(&table.url)?;
        let folder = self.file.resolve(".")?;
        let server =
            || Server { name: name.to_owned(), url: url.clone().into(), connections: table.connections, folder };
        Ok(Some(match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Database::Postgres(server()),
            Some(("mysql" | "mariadb", _)) => Database::MySql(server()),
            Some(("sqlite", path)) => Database::Sqlite(self.file.resolve(path.strip_prefix("//").unwrap_or(path))?),
            _ => {
                return Err(self
                    .file
                    .error(table.url.span(), "a database URL starts with `postgres://`, `mysql://` or `sqlite:`"));
            }
        }))
    }

    pub fn lacks(&self, database: &str) -> String {
        let known: Vec<&str> = self.written.databases.keys().map(String::as_str).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        format!("{} has no [databases.{database}]; it has {known}", self.file.path.display())
    }

    pub fn store(&self) -> Result<Location> {
        match self.written.store.as_ref().map(Spanned::get_ref) {
            Some(table @ StoreTable { url: Some(url), .. }) => self.location(url, table),
            Some(StoreTable { endpoint: Some(endpoint), .. }) => {
                Err(self.file.error(endpoint.span(), "an `endpoint` needs a `url` such as s3://bucket/prefix"))
            }
            _ => Ok(Location::Folder(self.file.resolve(".segmill")?)),
        }
    }

    /// How long a run's hold on its chunks outlasts its last sign of life.
    pub fn lease(&self) -> Result<Duration> {
        let written = self.written.store.as_ref().and_then(|store| store.get_ref().lease.clone());
        Ok(self.duration(&written, Duration::from_secs(20))?.clamp(Duration::from_secs(1), Duration::from_hours(24)))
    }

    pub fn druid(&self) -> Result<DruidConfig> {
        let lacking = || self.file.error(0..0, "missing table [druid], which a job needs unless it has a [target]");
        let written = self.written.druid.as_ref().ok_or_else(lacking)?;
        let (druid, refuse) = (written.get_ref(), |why| self.file.error(written.span(), why));
        let service = |own: &Option<Text>| match own.as_ref().or(druid.url.as_ref()) {
            Some(url) => self.http_url(url),
            None => Err(refuse("[druid] needs the Router's `url`, or each of `overlord`, `coordinator` and `broker`")),
        };
        let auth =
            match (self.optional(&druid.username)?, self.optional(&druid.password)?, self.optional(&druid.token)?) {
                (None, None, None) => None,
                (Some(username), password, None) => Some(Auth::Basic { username, password: password.map(Into::into) }),
                (None, None, Some(token)) => Some(Auth::Bearer(token.into())),
                _ => return Err(refuse("[druid] takes either `username` with `password`, or `token`")),
            };
        Ok(DruidConfig {
            overlord: service(&druid.overlord)?,
            coordinator: service(&druid.coordinator)?,
            broker: service(&druid.broker)?,
            auth,
            ca_file: self.path(&druid.ca_file)?,
            deep_storage: druid.deep_storage.as_ref().map(|written| self.deep_storage(written)).transpose()?,
            workers: druid.workers,
            load_timeout: self.duration(&druid.load_timeout, Duration::from_mins(15))?,
            lock_timeout: self.duration(&druid.lock_timeout, Duration::from_mins(5))?,
            store_access: StoreAccess {
                role: self.optional(&druid.store_role)?,
                variables: druid.store_key_variables.clone(),
            },
        })
    }

    pub fn superset(&self) -> Result<SupersetConfig> {
        let lacking = || {
            self.file
                .error(0..0, "the job has [superset], so this file needs one, with `url`, `username` and `password`")
        };
        let superset = self.written.superset.as_ref().ok_or_else(lacking)?;
        Ok(SupersetConfig {
            url: self.http_url(&superset.url)?,
            username: self.expand(&superset.username)?,
            password: self.expand(&superset.password)?.into(),
            provider: self.optional(&superset.provider)?.unwrap_or_else(|| "db".to_owned()),
            database: self.optional(&superset.database)?.unwrap_or_else(|| "druid".to_owned()),
            ca_file: self.path(&superset.ca_file)?,
        })
    }

    fn path(&self, text: &Option<Text>) -> Result<Option<PathBuf>> {
        self.optional(text)?.map(|path| self.file.resolve(&path)).transpose()
    }

    fn deep_storage(&self, written: &Spanned<TextOr<StoreTable>>) -> Result<Location> {
        let store = self.written.store.as_ref().map(|store| store.get_ref().clone()).unwrap_or_default();
        let own = match written.get_ref() {
            TextOr::Text(url) => {
                StoreTable { url: Some(Spanned::new(written.span(), url.clone())), ..StoreTable::default() }
            }
            TextOr::Table(table) => table.clone(),
        };
        let url = own.url.as_ref().ok_or_else(|| self.file.error(written.span(), "`deep_storage` needs a `url`"))?;
        let keys = if own.access_key_id.is_some() || own.secret_access_key.is_some() { &own } else { &store };
        let endpoint = own.endpoint.clone().or(store.endpoint.clone());
        self.location(
            url,
            &StoreTable { endpoint, region: own.region.clone().or(store.region.clone()), ..keys.clone() },
        )
    }

    /// A bucket that a job reads files from, with the store's endpoint and credentials.
    pub fn bucket(&self, url: &str) -> Result<Location> {
        let store = self.written.store.as_ref().map(|store| store.get_ref().clone()).unwrap_or_default();
        self.location(&Spanned::new(0..0, url.to_owned()), &store)
    }

    fn location(&self, url: &Text, table: &StoreTable) -> Result<Location> {
        let text = self.expand(url)?;
        let (name, prefix) = match text.split_once("://") {
            None => return Ok(Location::Folder(self.file.resolve(&text)?)),
            Some(("file", path)) => return Ok(Location::Folder(self.file.resolve(path)?)),
            Some(("s3", path)) => path.split_once('/').unwrap_or((path, "")),
            Some(_) => ("", ""),
        };
        if name.is_empty() || name.contains([':', '@']) {
            return Err(self.file.error(url.span(), "write s3://bucket/prefix, or the path of a folder"));
        }
        let keys = match (self.optional(&table.access_key_id)?, self.optional(&table.secret_access_key)?) {
            (Some(id), Some(secret)) => Some((id, secret.into())),
            (None, None) => None,
            _ => {
                return Err(self
                    .file
                    .error(url.span(), "give both `access_key_id` and `secret_access_key`, or neither"));
            }
        };
        let endpoint = table.endpoint.as_ref().map(|endpoint| self.http_url(endpoint)).transpose()?;
        Ok(Location::S3(Bucket {
            name: name.to_owned(),
            prefix: prefix.split('/').filter(|step| !step.is_empty()).flat_map(|step| [step, "/"]).collect(),
            endpoint: endpoint.map(|url| url.as_str().trim_end_matches('/').to_owned()),
            region: self.optional(&table.region)?,
            keys,
        }))
    }

    /// These URLs appear in messages, so they must hold no secret.
    fn http_url(&self, text: &Text) -> Result<Url> {
        match Url::parse(&self.expand(text)?) {
            Ok(url) if !url.username().is_empty() || url.password().is_some() => {
                Err(self.file.error(text.span(), "put credentials in their own keys, not in the URL"))
            }
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
            _ => Err(self.file.error(text.span(), "this must be a URL that starts with http:// or https://")),
        }
    }

    fn duration(&self, text: &Option<Text>, default: Duration) -> Result<Duration> {
        let Some(text) = text else { return Ok(default) };
        self.file.duration(&self.expand(text)?, text.span())
    }

    fn optional(&self, text: &Option<Text>) -> Result<Option<String>> {
        text.as_ref().map(|text| self.expand(text)).transpose()
    }

    /// Fills in each `${NAME}`. This waits until a value is used, so that a job needs only its own variables.
    fn expand(&self, text: &Text) -> Result<String> {
        let mut pieces = text.get_ref().split("${");
        let mut expanded = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let (name, rest) =
                piece.split_once('}').ok_or_else(|| self.file.error(text.span(), "a `${` is never closed"))?;
            let unset = |_| self.file.error(text.span(), format!("the environment variable {name} is not set"));
            expanded += &(std::env::var(name).map_err(unset)? + rest);
        }
        Ok(expanded)
    }
}
