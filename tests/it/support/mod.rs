//! What the tests share: a scene to run segmill in, and clients for the services of `scripts/stack`.

pub mod druid;
pub mod proxy;
pub mod relay;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const HOUR: &str = "2026-03-01T10";
pub const HOUR_MILLIS: i64 = 1_772_359_200_000;
pub const ENGINES: [&str; 2] = ["indexer", "direct"];

pub const TABLE: &str = "postgres";

pub const ENVIRONMENT: [(&str, &str); 3] =
    [("AWS_ACCESS_KEY_ID", "devkey"), ("AWS_SECRET_ACCESS_KEY", "devsecret"), ("AWS_EC2_METADATA_DISABLED", "true")];

pub static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

pub fn port(base: u16) -> u16 {
    base + std::env::var("STACK_OFFSET").map_or(0, |offset| offset.parse().unwrap())
}

pub fn url(base: u16) -> String {
    format!("http://127.0.0.1:{}", port(base))
}

pub fn is_druid27() -> bool {
    std::env::var("STACK_DRUID").is_ok_and(|release| release == "27")
}

pub fn stack(arguments: &[&str]) -> String {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/stack")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

pub fn postgres_url() -> String {
    format!("postgres://postgres@127.0.0.1:{}/postgres", port(15432))
}

/// Runs statements, and gives the rows of any queries as text.
pub fn postgres(sql: &str) -> Vec<Vec<Option<String>>> {
    RUNTIME.block_on(async {
        let (client, connection) = tokio_postgres::connect(&postgres_url(), tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        let row = |message| match message {
            tokio_postgres::SimpleQueryMessage::Row(row) => {
                Some((0..row.len()).map(|at| row.get(at).map(str::to_owned)).collect())
            }
            _ => None,
        };
        client.simple_query(sql).await.unwrap().into_iter().filter_map(row).collect()
    })
}

pub fn mysql_url() -> String {
    format!("mysql://root@127.0.0.1:{}/shop", port(13306))
}

pub fn mysql(sql: &str) {
    use ::mysql::prelude::Queryable;
    let mut connection = ::mysql::Conn::new(mysql_url().as_str()).unwrap();
    for statement in ["SET time_zone = '+00:00', sql_mode = ''"].into_iter().chain(sql.split(';')) {
        connection.query_drop(statement).unwrap();
    }
}

/// Sends a signed request to the stack's S3.
pub fn s3(path: &str, arguments: &[&str]) -> String {
    let signed = [
        "-fsS",
        "--aws-sigv4",
        "aws:amz:us-east-1:s3",
        "-u",
        "devkey:devsecret",
        "-H",
        "x-amz-content-sha256:UNSIGNED-PAYLOAD",
    ];
    let output =
        Command::new("curl").args(signed).args(arguments).arg(format!("{}/{path}", url(18333))).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The keys under a prefix of one of the stack's buckets, and those of its unfinished uploads.
pub fn s3_keys(bucket: &str, prefix: &str) -> Vec<String> {
    let list = |query: &str| s3(&format!("{bucket}?{}", query.replace("PREFIX", &prefix.replace('/', "%2F"))), &[]);
    let listing = list("list-type=2&prefix=PREFIX") + &list("prefix=PREFIX&uploads=");
    let keys = listing.split("<Key>").skip(1).map(|rest| rest.split('<').next().unwrap().to_owned());
    keys.filter(|key| !key.ends_with('/')).collect()
}

pub fn sample_data(name: &str) -> String {
    fs::read_to_string(format!("{}/sample-data/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Rows from PostgreSQL or from Druid, as sorted lines that can be compared.
pub fn lines<T: Into<Value>>(rows: Vec<Vec<T>>) -> Vec<String> {
    let cell = |value: T| match value.into() {
        Value::String(text) => text,
        other => other.to_string(),
    };
    let mut lines: Vec<String> =
        rows.into_iter().map(|row| row.into_iter().map(cell).collect::<Vec<_>>().join("|")).collect();
    lines.sort();
    lines
}

pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(180), "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// A folder with a job, its connections and a SQLite database, and a datasource that no other test uses.
pub struct Scene {
    pub name: String,
    pub folder: TempDir,
    /// The bodies of `[store]`, `[druid]` and `[databases.pg]`.
    pub store: String,
    pub druid: String,
    pub postgres: String,
    /// `{name}` stands for the datasource.
    pub job: String,
}

pub const PRICES_JOB: &str = r#"datasource = "{name}"
time = "at"
[source]
database = "lite"
table = "prices"
[columns]
at = "timestamp"
sku = "string"
price = "decimal(8,2)"
"#;

impl Scene {
    pub fn new(job: &str) -> Self {
        let name = format!("t{:012x}", getrandom::u64().unwrap() >> 16);
        let druid = if is_druid27() {
            format!("username = 'admin'\npassword = 'devsecret'\ndeep_storage = '{}'\n", stack(&["path", "druid/deep"]))
        } else {
            format!("deep_storage = {{ url = 's3://deep/segments', endpoint = '{}' }}\n", url(18333))
        };
        let scene = Self {
            folder: TempDir::new().unwrap(),
            store: "url = 'store'".to_owned(),
            druid: format!("url = '{}'\n{druid}", url(18888)),
            postgres: format!("url = '{}'", postgres_url()),
            job: job.to_owned(),
            name,
        };
        scene.sqlite("CREATE TABLE prices (at, sku, price)");
        scene
    }

    /// Four prices in the hour that the tests load. [`TABLE`] may stand for an engine.
    pub fn prices(engine: &str) -> Self {
        let scene = match engine {
            TABLE => Self::new(PRICES_JOB).with_postgres().into_table(),
            _ => Self::new(&format!("engine = '{engine}'\n{PRICES_JOB}")),
        };
        scene.sqlite(
            "INSERT INTO prices VALUES ('2026-03-01 10:00', 'tea', 4.5), ('2026-03-01 10:15', 'rice', 2.15),
                                       ('2026-03-01 10:30', 'milk', 1.09), ('2026-03-01 10:45', NULL, NULL)",
        );
        scene
    }

    /// A job from `specs/`, with the tests' databases in place of its own.
    pub fn sample(name: &str) -> Self {
        let root = env!("CARGO_MANIFEST_DIR");
        let job = fs::read_to_string(format!("{root}/specs/{name}.toml")).unwrap();
        let job = job
            .replacen(&format!("datasource = \"{name}\""), "datasource = \"{name}\"", 1)
            .replace("\"../", &format!("\"{root}/"));
        Self::new(&job.replace("\"shop\"", "\"pg\"").replace("\"sample\"", "\"lite\""))
    }

    /// Adds the database `my`.
    pub fn with_mysql(self, options: &str) -> Self {
        Self { postgres: format!("{}\n[databases.my]\nurl = '{}{options}'", self.postgres, mysql_url()), ..self }
    }

    /// Gives the scene a PostgreSQL schema of its own, in which [`Self::pg`] and the job work.
    pub fn with_postgres(self) -> Self {
        postgres(&format!("CREATE SCHEMA {}", self.name));
        Self { postgres: format!("url = '{}?options=-csearch_path%3D{}'", postgres_url(), self.name), ..self }
    }

    /// Sends the job's rows to PostgreSQL, and leaves it no Druid. `[target]` is the job's last table.
    pub fn into_table(self) -> Self {
        let job = self.job.lines().filter(|line| !line.starts_with("engine")).collect::<Vec<_>>().join("\n");
        Self { job: job + "\n[target]\ndatabase = 'pg'\n", druid: String::new(), ..self }
    }

    pub fn has_table(&self) -> bool {
        self.druid.is_empty()
    }

    pub fn pg_lines(&self, sql: &str) -> Vec<String> {
        lines(self.pg(sql))
    }

    /// The tables that are named after the job's, and are not its partitions.
    pub fn shadows(&self) -> Vec<String> {
        self.pg_lines(
            "SELECT relname FROM pg_class WHERE relname ~ '^{name}_(2|all)' AND relkind = 'r' AND NOT relispartition",
        )
    }

    /// Druid's rows, or the table's in Druid's form, in order of time.
    fn scan(&self, fields: &[&str]) -> Vec<Vec<Value>> {
        if !self.has_table() {
            return druid::scan(&self.name, fields);
        }
        let fields = fields.join(", ").replace("__time", "(extract(epoch FROM at) * 1000)::bigint");
        let fields = fields.replace("price_e2", "(price * 100)::bigint");
        let rows = self.pg(&format!("SELECT json_build_array({fields}) FROM {{name}} ORDER BY at"));
        rows.iter().map(|row| serde_json::from_str(row[0].as_ref().unwrap()).unwrap()).collect()
    }

    /// `{name}` stands for the datasource.
    pub fn pg(&self, sql: &str) -> Vec<Vec<Option<String>>> {
        postgres(&format!("SET search_path = {}; SET TimeZone = UTC; {}", self.name, sql.replace("{name}", &self.name)))
    }

    /// Runs a script from `sample-data/`, with these values for its `:names`.
    pub fn pg_sample(&self, name: &str, values: &[(&str, &str)]) {
        let script = values.iter().fold(sample_data(name), |script, (name, value)| script.replace(name, value));
        self.pg(script.split("VACUUM").next().unwrap());
    }

    pub fn on_s3(self, endpoint: &str) -> Self {
        Self { store: format!("url = 's3://stage/tests'\nendpoint = '{endpoint}'"), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Applies an upsert's changes.
    pub fn upsert(&self) -> Ran {
        self.run("ingest", &[])
    }

    /// Druid's rows, each as its hour and these fields.
    pub fn served(&self, fields: &[&str]) -> Vec<String> {
        let row = |row: Vec<Value>| {
            let time = chrono::DateTime::from_timestamp_millis(row[0].as_i64().unwrap()).unwrap();
            format!("{}h {}", time.format("%H"), row[1..].iter().map(Value::to_string).collect::<Vec<_>>().join(" "))
        };
        let mut rows: Vec<String> = self.scan(&[&["__time"], fields].concat()).into_iter().map(row).collect();
        rows.sort();
        rows
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.path("source.db")).unwrap()
    }

    pub fn sqlite(&self, sql: &str) {
        self.database().execute_batch(sql).unwrap();
    }

    /// Writes the job and its connections as they now stand.
    pub fn save(&self) -> PathBuf {
        let Self { store, druid, postgres, .. } = self;
        let patience = if druid.contains("load_timeout") { "" } else { "load_timeout = '90s'" };
        let databases = format!("[databases.lite]\nurl = 'sqlite:source.db'\n[databases.pg]\n{postgres}");
        let druid = if self.has_table() { String::new() } else { format!("[druid]\n{druid}\n{patience}") };
        fs::write(self.path("segmill.toml"), format!("[store]\n{store}\n{druid}\n{databases}")).unwrap();
        fs::write(self.path("job.toml"), self.job.replace("{name}", &self.name)).unwrap();
        self.path("job.toml")
    }

    pub fn command(&self, command: &str, arguments: &[&str]) -> Command {
        self.bare(&[&[command, self.path("job.toml").to_str().unwrap(), "--json"], arguments].concat())
    }

    /// For a command that does not take the job first. It runs in the scene's folder.
    pub fn bare(&self, arguments: &[&str]) -> Command {
        self.save();
        let mut segmill = Command::new(env!("CARGO_BIN_EXE_segmill"));
        segmill.args(arguments).current_dir(self.folder.path()).env_remove("SEGMILL_CONFIG").envs(ENVIRONMENT);
        segmill
    }

    pub fn run(&self, command: &str, arguments: &[&str]) -> Ran {
        self.command(command, arguments).output().unwrap().into()
    }

    pub fn start(&self, command: &str, arguments: &[&str]) -> Child {
        self.command(command, arguments).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    pub fn ingest(&self, interval: &str, flags: &[&str]) -> Ran {
        self.run("ingest", &[&["--interval", interval], flags].concat())
    }

    /// Each chunk's state, as `status` gives it.
    pub fn states(&self) -> Vec<String> {
        self.run("status", &[]).each("state")
    }

    pub fn staged_files(&self) -> Vec<PathBuf> {
        files_under(&self.path(&format!("store/{}{}/data", self.name, if self.has_table() { "@pg" } else { "" })))
    }

    /// The hour's SKUs and prices, as the target answers now.
    pub fn served_prices(&self) -> String {
        let rows = self.scan(&["sku", "price_e2"]);
        rows.iter().map(|row| format!("{}={}", row[0].as_str().unwrap_or("null"), row[1])).collect::<Vec<_>>().join(" ")
    }
}

pub const FIRST_PRICES: &str = "tea=450 rice=215 milk=109 null=null";

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub json: Value,
    pub stderr: String,
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
        Self { code: output.status.code(), json, stderr: String::from_utf8_lossy(&output.stderr).into_owned() }
    }
}

pub fn signal(process: u32, name: &str) {
    Command::new("kill").args([&format!("-{name}"), &process.to_string()]).status().unwrap();
}

impl Ran {
    pub fn of(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn each(&self, key: &str) -> Vec<String> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        self.json["chunks"].as_array().unwrap().iter().map(|chunk| text(&chunk[key])).collect()
    }

    #[track_caller]
    pub fn ends(self, outcomes: &[&str]) -> Self {
        assert_eq!(self.each("outcome"), outcomes, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn fails(self, code: i32, saying: &[&str]) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for words in saying {
            assert!(self.stderr.contains(words), "no `{words}` in: {}", self.stderr);
        }
        self
    }
}
