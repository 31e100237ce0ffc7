//! The PostgreSQL source, through the library.

use std::sync::Mutex;

use segmill::error::{Kind, Result};
use segmill::job::Job;
use segmill::source::{Batch, Reading, Scope};

use crate::support::{HOUR, Scene, postgres, postgres_url, stack, wait_until};

fn scene(settings: &str, source: &str, value: &str) -> Scene {
    let columns = format!("[columns]\nat = 'timestamp'\nv = {value}");
    Scene::new(&format!("datasource = 'x'\ntime = 'at'\n{settings}\n[source]\ndatabase = 'pg'\n{source}\n{columns}"))
}

fn open(scene: &Scene, interval: &str) -> Result<Reading<'static>> {
    let job = Box::leak(Box::new(Job::load(&scene.save(), None)?));
    Reading::open(job, Scope::Chunks(job.calendar.chunks(interval)?.leak()), 1 << 30)
}

/// The values of `v`, sorted as text.
fn drain(reading: Reading) -> Result<Vec<String>> {
    let values = Mutex::new(Vec::new());
    let keep = |Batch { frame, .. }: Batch| {
        let column = frame.column("v")?.cast(&polars_core::prelude::DataType::String)?;
        values.lock().unwrap().extend(column.str()?.iter().map(|value| value.unwrap_or("null").to_owned()));
        Ok(())
    };
    reading.read(&|feed| feed(&mut &keep))?;
    let mut values = values.into_inner().unwrap();
    values.sort();
    Ok(values)
}

fn read_expression(expression: &str, pinned: &str) -> Result<String> {
    let query = format!("query = \"\"\"SELECT {{{{start}}}} AS at, {expression} AS v\"\"\"");
    Ok(drain(open(&scene("", &query, pinned), HOUR)?)?.concat())
}

#[test]
#[ignore = "needs scripts/stack"]
fn every_type_converts_or_is_named() {
    for (expression, pinned, value) in [
        ("19.99::float4", "'decimal(8,2)'", "19.99"),
        ("1234567936::float4", "'long'", "1234567936"),
        ("19.99::money", "'decimal(8,2)'", "19.99"),
        ("7::int2", "'decimal(8,2)'", "7.00"),
        ("2/3::numeric", "{ type = 'decimal(8,2)', round = true }", "0.67"),
        ("1e37::numeric + 1", "{ type = 'decimal(38,0)', as = 'string' }", "10000000000000000000000000000000000001"),
        ("1042.0::float8", "'string'", "1042"),
        ("'ab'::char(4)", "'string'", "ab"),
        ("'00000000-0000-0000-0000-00000000000A'::uuid", "'string'", "00000000-0000-0000-0000-00000000000a"),
        ("'192.168.1.5'::inet", "'string'", "192.168.1.5"),
        ("ARRAY[1, NULL]", "'string'", "{1,NULL}"),
        ("decode('00ff', 'hex')", "'string'", "\\x00ff"),
        ("'NaN'::float8", "{ type = 'double', on_invalid = 'null' }", "null"),
        ("NULL", "'long'", "null"),
    ] {
        assert_eq!(read_expression(expression, pinned).as_deref(), Ok(value), "{expression}");
    }
    for (expression, pinned, why) in [
        ("2/3::numeric", "'decimal(8,2)'", "0.66666666666666666667"),
        ("'NaN'::numeric", "'decimal(8,2)'", "NaN"),
        ("'-Infinity'::float8", "'double'", "not finite"),
        ("'infinity'::timestamptz", "'timestamp'", "not finite"),
        ("'294276-01-01'::timestamp", "'timestamp'", "outside the years"),
        ("18446744073709551614", "'long'", "too large"),
        ("3", "'boolean'", "true or false"),
        ("1 / 0", "'long'", "division by zero"),
    ] {
        let error = read_expression(expression, pinned).unwrap_err();
        assert!(error.kind == Kind::Data && error.message.contains(why), "{expression}: {error}");
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn numerics_agree_with_the_servers_own_text() {
    let numbers =
        "SELECT trim_scale(((hashint8(i) % 10::numeric ^ (i % 11))::numeric || 'e' || i % 70 - 45)::numeric) AS n, i
                   FROM generate_series(1, 3000) AS i";
    let query = format!("query = '''SELECT {{{{start}}}} AS at, round(n, 60 + i % 4) AS v FROM ({numbers}) AS t'''");
    let mut expected: Vec<String> = postgres(numbers).into_iter().map(|mut row| row.remove(0).unwrap()).collect();
    expected.sort();
    assert_eq!(drain(open(&scene("", &query, "'string'"), HOUR).unwrap()).unwrap(), expected);
}

#[test]
#[ignore = "needs scripts/stack"]
fn parallel_readers_see_every_row_once_on_one_snapshot() {
    let rows = "SELECT timestamptz '2026-03-01 09:30Z' + i * interval '0.1 s' AS at, nullif(i, 20000) AS v, repeat('x', 100) AS padding
                FROM generate_series(1, 72000) AS i";
    for (create, source, split) in [
        ("CREATE TABLE NAME AS ROWS", "table = 'public.{name}'", "ctid"),
        ("CREATE TABLE NAME AS ROWS; CREATE INDEX ON NAME (at)", "table = '{name}'", "10:20:00"),
        (
            "CREATE TABLE NAME (at timestamp, v int, padding text) PARTITION BY LIST (padding);
             CREATE TABLE NAME_all PARTITION OF NAME DEFAULT; SET TimeZone = 'UTC'; INSERT INTO NAME ROWS",
            "table = '{name}'",
            "10:20:00",
        ),
        (
            "CREATE TABLE NAME AS ROWS; CREATE VIEW \"NAME View\" AS TABLE NAME",
            "table = '{name} View'\nsplit_by = 'v'",
            "hash_array",
        ),
        ("CREATE TABLE NAME AS ROWS", "query = 'SELECT at, v FROM {name} -- all'\nsplit_by = 'v'", "hash_array"),
    ] {
        let mut scene = scene("", source, "'long'");
        scene.postgres += "\nconnections = 3";
        postgres(&create.replace("NAME", &scene.name).replace("ROWS", rows));
        let reading = open(&scene, HOUR).unwrap();
        let plan = scene.ingest(HOUR, &["--dry-run"]).json["sql"].take();
        assert!(reading.readers() == 3 && plan[1].to_string().contains(split), "{plan}");
        postgres(&format!("UPDATE {} SET v = -1", scene.name));
        let mut expected: Vec<String> =
            (18_000..54_000).map(|v| if v == 20_000 { "null".to_owned() } else { v.to_string() }).collect();
        expected.sort();
        assert!(drain(reading).unwrap() == expected, "{source}");
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn each_chunk_of_a_query_gets_its_own_bounds() {
    let query = "query = 'SELECT {{start}} AS at, extract(epoch FROM {{end}} - {{start}}) AS v'";
    assert_eq!(drain(open(&scene("", query, "'long'"), "2026-03-01T10/PT3H").unwrap()).unwrap(), ["3600"; 3]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_time_without_a_zone_is_in_the_jobs_whatever_the_servers() {
    let bounded = "query = 'SELECT * FROM {name} WHERE at >= {{start}} AND at < {{end}}'";
    for source in ["table = '{name}'", bounded] {
        let mut scene = scene("timezone = 'Asia/Seoul'", source, "'long'");
        scene.postgres = format!("url = '{}?options=-c%20TimeZone%3DAmerica/Denver'", postgres_url());
        postgres(&format!("CREATE TABLE {} AS SELECT timestamp '2026-05-01 00:30' AS at, 1 AS v", scene.name));
        let rows = |hour| drain(open(&scene, hour).unwrap()).unwrap().len();
        assert_eq!(["2026-04-30T15Z", "2026-05-01T00Z", "2026-05-01T06Z"].map(rows), [1, 0, 0]);
    }
    let scene = scene("timezone = 'Europe/Berlin'", "table = '{name}'", "'long'");
    postgres(&format!("CREATE TABLE {} AS SELECT timestamp '2026-10-25 02:30' AS at, 1 AS v", scene.name));
    for hour in ["2026-10-25T00Z", "2026-10-25T01Z"] {
        assert!(drain(open(&scene, hour).unwrap()).unwrap_err().message.contains("ambiguous"), "{hour}");
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_query_cannot_write() {
    let sequence = scene("", "", "").name;
    postgres(&format!("CREATE SEQUENCE {sequence}"));
    let error = read_expression(&format!("nextval('{sequence}')"), "'long'").unwrap_err();
    assert!(error.kind == Kind::Usage && error.message.contains("read-only"), "{error}");
}

#[test]
#[ignore = "needs scripts/stack"]
fn tls_follows_sslmode() {
    let query = "query = 'SELECT {{start}} AS at, ssl AS v FROM pg_stat_ssl WHERE pid = pg_backend_pid()'";
    let root = format!("sslrootcert={}", stack(&["path", "postgres-ca.pem"]));
    for (host, options, encrypted) in [
        ("127.0.0.1", "sslmode=disable".to_owned(), Some("false")),
        ("127.0.0.1", String::new(), Some("true")),
        ("127.0.0.1", "sslmode=require".to_owned(), Some("true")),
        ("127.0.0.1", format!("sslmode=verify-full&{root}"), Some("true")),
        ("127.0.0.1", "sslmode=verify-full".to_owned(), None),
        ("localhost", format!("hostaddr=127.0.0.1&sslmode=verify-ca&{root}"), Some("true")),
        ("localhost", format!("hostaddr=127.0.0.1&sslmode=verify-full&{root}"), None),
    ] {
        let mut scene = scene("", query, "'string'");
        scene.postgres = format!("url = '{}?{options}'", postgres_url().replace("127.0.0.1", host));
        match (open(&scene, HOUR).and_then(drain), encrypted) {
            (Ok(values), Some(encrypted)) => assert_eq!(values, [encrypted], "{options}"),
            (Err(error), None) => assert!(error.message.contains("certificate"), "{options}: {error}"),
            (result, _) => panic!("{options}: {result:?}"),
        }
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_table_that_is_being_refilled_is_never_read_as_empty() {
    let through_function = "query = 'SELECT * FROM {name}_rows()'";
    for source in ["table = '{name}'", "query = 'TABLE {name}'", through_function] {
        let scene = scene("", source, "'long'");
        let sql = |text: &str| postgres(&text.replace("NAME", &scene.name));
        sql("CREATE TABLE NAME (at timestamptz, v int) PARTITION BY LIST (v); CREATE TABLE NAME_all PARTITION OF NAME DEFAULT;
             INSERT INTO NAME VALUES ('2026-03-01 10:00Z', 1);
             CREATE FUNCTION NAME_rows() RETURNS SETOF NAME STABLE LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE NAME; END'");
        let is_locked = |granted: bool| {
            !sql(&format!("SELECT 1 FROM pg_locks WHERE relation = 'NAME_all'::regclass AND granted = {granted}"))
                .is_empty()
        };
        let read = std::thread::scope(|scope| {
            // The writer commits once the reader is waiting for it.
            scope.spawn(|| {
                sql("TRUNCATE NAME_all; INSERT INTO NAME VALUES ('2026-03-01 10:00Z', 2);
                     DO 'BEGIN FOR i IN 1..600 LOOP
                           EXIT WHEN EXISTS (SELECT FROM pg_locks WHERE relation = ''NAME_all''::regclass AND NOT granted);
                           PERFORM pg_sleep(0.1);
                         END LOOP; END'")
            });
            wait_until("the writer has its lock", || is_locked(true));
            open(&scene, HOUR).and_then(drain)
        });
        match read {
            Err(error) if source == through_function => {
                assert!(error.is_passing() && error.message.contains("truncated"), "{error}")
            }
            read => assert_eq!(read.unwrap(), ["2"], "{source}"),
        }
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_policy_hides_rows_only_from_a_role_that_asks_for_that() {
    let mut scene = scene("", "table = 't'", "'long'").with_postgres();
    scene.pg("CREATE TABLE t AS SELECT timestamptz '2026-03-01 10:00Z' AS at, v FROM generate_series(1, 2) v;
              ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON t USING (v = 1);
              CREATE ROLE {name} LOGIN; GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT ON t TO {name}");
    scene.postgres = scene.postgres.replace("postgres@", &format!("{}@", scene.name));
    assert!(open(&scene, HOUR).and_then(drain).unwrap_err().message.contains("BYPASSRLS"));
    scene.pg("ALTER ROLE {name} SET row_security = on");
    assert_eq!(open(&scene, HOUR).and_then(drain).unwrap(), ["1"]);
}
