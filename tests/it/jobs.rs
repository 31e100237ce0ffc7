//! Job files, connections and the command line. None of this needs a service.

use std::fs;

use crate::support::{HOUR, PRICES_JOB, Scene};

fn dry_run(scene: &Scene) -> crate::support::Ran {
    scene.ingest(HOUR, &["--dry-run"])
}

#[test]
fn a_mistake_in_a_job_names_its_line_and_the_fix() {
    for (from, to, saying) in [
        ("time = ", "granularty = 'day'\ntime = ", &["job.toml:2:", "did you mean `granularity`"][..]),
        ("time = ", "engine = 'direkt'\ntime = ", &["job.toml:2:", "did you mean `direct`"]),
        ("time = ", "timezone = 'Europe/Berln'\ntime = ", &["job.toml:2:", "`Europe/Berlin`"]),
        ("time = ", "max_shrink = 50\ntime = ", &["job.toml:2:", "from 0 to 1"]),
        ("time = ", "mode = 'upsert'\ntime = ", &["job.toml:2:", "need a `key`"]),
        ("time = ", "key = ['skuu']\ntime = ", &["job.toml:2:", "did you mean `sku`"]),
        ("table =", "op = 'Op'\ntable =", &["job.toml:3:", "need `mode = \"upsert\"`"]),
        ("table = \"prices\"", "files = '*.csv'", &["job.toml:3:", "do not go with `files`"]),
        ("time = \"at\"", "time = \"att\"", &["job.toml:2:", "did you mean `at`"]),
        ("time = \"at\"", "time = \"sku\"", &["job.toml:8:", "timestamp or a date"]),
        ("time = \"at\"", "", &["missing key `time`"]),
        ("{name}", "a/b", &["job.toml:1:", "datasource name"]),
        ("\"lite\"", "\"light\"", &["job.toml:4:", "[databases.light]", "lite, pg"]),
        ("table =", "query = 'SELECT 1'\ntable =", &["job.toml:3:", "exactly one"]),
        ("\"string\"", "\"varchar(20)\"", &["job.toml:8:", "did you mean `string`"]),
        ("\"string\"", "{ type = 'string', on_invlid = 'null' }", &["job.toml:8:", "did you mean `on_invalid`"]),
        ("\"string\"", "{ type = 'string', as = 'double' }", &["job.toml:8:", "only for decimals"]),
        ("(8,2)", "(2,8)", &["job.toml:9:", "decimal(12,2)"]),
        ("sku =", "price_e2 =", &["job.toml:9:", "stored as `price_e2`"]),
        ("sku =", "__sku =", &["job.toml:8:", "reserved"]),
        ("sku =", "'a,b' =", &["job.toml:8:", "comma"]),
        ("sku =", "skuu =", &["no column `skuu`", "did you mean `sku`"]),
        ("\"prices\"", "\"prizes\"", &["no such table: prizes"]),
        ("table = \"prices\"", "query = 'SELECT *, 1 AS extra FROM prices'", &["`extra`, which is not pinned"]),
        ("table = \"prices\"", "query = 'SELECT at, \"skuu\" AS sku, price FROM prices'", &["no such column"]),
    ] {
        dry_run(&Scene::new(&PRICES_JOB.replace(from, to))).fails(2, saying);
    }
}

#[test]
fn a_job_may_be_saved_by_any_editor_and_typed_in_any_case() {
    let typed = format!("\u{feff}granularity = 'Hour'\ntimezone = 'utc'\n{PRICES_JOB}")
        .replace("decimal(8,2)", "DECIMAL(8, 2)");
    let (clean, typed) = (dry_run(&Scene::new(PRICES_JOB)), dry_run(&Scene::new(&typed.replace('\n', "\r\n"))));
    assert_eq!(typed.code, Some(0), "{}", typed.stderr);
    let dimensions = "/spec/spec/dataSchema/dimensionsSpec";
    assert_eq!(typed.json.pointer(dimensions).unwrap(), clean.json.pointer(dimensions).unwrap());
}

#[test]
fn a_dry_run_prints_the_sql_and_a_strict_spec_and_writes_nothing() {
    let scene = Scene::new(PRICES_JOB);
    let plan = dry_run(&scene).json;
    assert_eq!(plan["sql"][0], r#"SELECT "at", "sku", "price" FROM "prices""#);
    let spec = &plan["spec"]["spec"];
    assert_eq!(
        spec["dataSchema"]["granularitySpec"]["intervals"][0],
        "2026-03-01T10:00:00.000Z/2026-03-01T11:00:00.000Z"
    );
    assert_eq!(spec["dataSchema"]["granularitySpec"]["rollup"], false);
    assert_eq!(spec["ioConfig"]["dropExisting"], false);
    assert_eq!(spec["tuningConfig"]["maxParseExceptions"], 0);
    assert!(!scene.path("store").exists());
}

#[test]
fn an_interval_must_be_given_and_whole() {
    let scene = Scene::new(PRICES_JOB);
    scene.run("ingest", &[]).fails(2, &["--interval"]);
    scene.ingest("2026-03-01T10:30/PT1H", &[]).fails(2, &["2026-03-01T10:00:00.000Z/2026-03-01T12:00:00.000Z"]);
    assert_eq!(scene.run("status", &["--interval", "2026-03-01T10:30/PT1H"]).each("state"), ["missing"; 2]);
}

#[test]
fn connections_are_found_above_the_job_and_read_the_environment() {
    let mut scene = Scene::new(PRICES_JOB);
    scene.store = "url = '${TEST_STORE}/below'".to_owned();
    dry_run(&scene).fails(2, &["segmill.toml:2:", "TEST_STORE is not set"]);

    let job = scene.path("jobs/hourly/job.toml");
    fs::create_dir_all(job.parent().unwrap()).unwrap();
    fs::rename(scene.save(), &job).unwrap();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_segmill"));
    let output =
        command.args(["ingest", "--dry-run", "--interval", HOUR]).arg(job).env("TEST_STORE", "kept").output().unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains(scene.path("kept/below").to_str().unwrap()));
}

#[test]
fn a_broken_line_of_the_connections_does_not_show_its_secret() {
    for line in
        ["password = \"7531902", "password = 7531902", "pasword = '7531902'", "broker = 'http://me:7531902@127.0.0.1'"]
    {
        let mut scene = Scene::new(PRICES_JOB);
        scene.druid = format!("url = 'http://127.0.0.1:1'\nusername = 'me'\n{line}");
        let ran = dry_run(&scene).fails(2, &["segmill.toml:6:"]);
        assert!(!format!("{ran:?}").contains("7531902"), "{ran:?}");
    }
}

#[test]
fn an_unreachable_service_is_named() {
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut scene = Scene::new(PRICES_JOB);
    scene.druid = format!("url = 'http://{closed}'");
    scene.ingest(HOUR, &[]).fails(4, &["cannot reach Druid", &closed.to_string()]);

    scene.job = PRICES_JOB.replace("lite", "pg");
    scene.postgres = format!("url = 'postgres://me:7531902@{closed}/shop'");
    assert!(!format!("{:?}", dry_run(&scene).fails(4, &["database `pg`", "refused"])).contains("7531902"));
    scene.on_s3(&format!("http://{closed}")).run("status", &[]).fails(4, &["s3://stage/tests/", "refused"]);
}

#[test]
fn a_ledger_from_a_newer_release_is_refused_by_name() {
    let scene = Scene::new(PRICES_JOB);
    let folder = scene.path(&format!("store/{}/ledger", scene.name));
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("00000000000000000001.json"), r#"{"format": 99, "anything": []}"#).unwrap();
    scene.run("status", &[]).fails(2, &["ledger format 99", "upgrade"]);
    fs::write(folder.join("00000000000000000001.json"), r#"{"format": 1}"#).unwrap();
    scene.run("gc", &[]).fails(2, &["ledger format 1", "new store"]);
}

#[test]
fn a_database_that_accepts_and_never_answers_is_given_up_on() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut scene = Scene::new(&PRICES_JOB.replace("lite", "pg"));
    scene.postgres = format!("url = 'postgres://me@{}/shop?connect_timeout=1'", silent.local_addr().unwrap());
    dry_run(&scene).fails(4, &["did not answer within 1s"]);
}
