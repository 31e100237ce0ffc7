//! What a schedule makes due, by a passed-in clock, and `backfill`.

use serde_json::json;

use crate::support::proxy::{Fault, Proxy, stall};
use crate::support::{HOUR, PRICES_JOB, Ran, Scene, druid, url};

pub fn scheduled(settings: &str, schedule: &str) -> Scene {
    Scene::new(&format!("engine = 'direct'\n{settings}\n{PRICES_JOB}[schedule]\n{schedule}"))
}

/// One row in each of so many hours from 1 March.
pub fn fill_hours(scene: &Scene, hours: u32) {
    scene.sqlite(&format!(
        "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {hours})
         INSERT INTO prices SELECT datetime('2026-03-01', i || ' hours'), 'tea', i FROM n"
    ));
}

fn due(scene: &Scene, now: &str) -> Vec<String> {
    let plan = scene.run("ingest", &["--dry-run", "--now", now]);
    assert_eq!(plan.code, Some(0), "{}", plan.stderr);
    plan.json["intervals"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|chunk| chunk.as_str().unwrap().replace(":00:00.000Z", ""))
        .collect()
}

#[test]
fn start_is_the_first_data_to_load_and_sets_the_origin() {
    let daily = |more: &str| scheduled("granularity = 'day'", &format!("start = '2020-08-10 02:00'\n{more}"));
    let days = ["2020-08-10T02/2020-08-11T02", "2020-08-11T02/2020-08-12T02", "2020-08-12T02/2020-08-13T02"];
    assert_eq!(due(&daily(""), "2020-08-13T20:00"), days);
    assert_eq!(due(&daily(""), "2020-08-13T02:04"), days[..2]);
    assert_eq!(due(&daily(""), "2020-08-01"), [""; 0]);
    assert_eq!(due(&daily("catchup = false"), "2020-08-13T20:00"), days[2..]);
    assert_eq!(due(&daily("end = 2020-08-12T02:00:00"), "2021-01-01"), days[..2]);
    assert_eq!(
        daily("").ingest("2020-08-11", &["--dry-run"]).json["intervals"][0],
        "2020-08-11T02:00:00.000Z/2020-08-12T02:00:00.000Z"
    );
    daily("end = '2020-08-12'").run("ingest", &[]).fails(2, &["whole number of chunks"]);
    daily("every = '1h'").run("ingest", &[]).fails(2, &["no `every`"]);
    scheduled("mode = 'snapshot'", "start = '2020-08-10'").run("ingest", &[]).fails(2, &["only `every`"]);
}

#[test]
fn local_days_last_23_or_25_hours() {
    let from = |granularity: &str, start: &str| {
        scheduled(&format!("granularity = '{granularity}'\ntimezone = 'Europe/Berlin'"), &format!("start = '{start}'"))
    };
    assert_eq!(due(&from("day", "2026-03-29"), "2026-03-29T22:05"), ["2026-03-28T23/2026-03-29T22"]);
    assert_eq!(due(&from("day", "2026-10-25"), "2026-10-25T23:04"), [""; 0]);
    assert_eq!(due(&from("day", "2026-10-25"), "2026-10-25T23:05"), ["2026-10-24T22/2026-10-25T23"]);
    assert_eq!(due(&from("hour", "2026-03-29"), "2026-03-29T22:05").len(), 23);
    assert_eq!(due(&from("hour", "2026-10-25"), "2026-10-25T23:05").len(), 25);
    // On the 29th there is no 02:00, and that day begins when the clocks have jumped.
    assert_eq!(
        due(&from("day", "2026-03-28T02"), "2026-03-30T01"),
        ["2026-03-28T01/2026-03-29T01", "2026-03-29T01/2026-03-30T00"]
    );
}

#[test]
#[ignore = "needs scripts/stack"]
fn lookback_catches_a_late_row_and_three_days_of_downtime_are_made_up() {
    let store = Proxy::before(18333, |_| Fault::None);
    let scene = scheduled("", "start = '2026-03-01'").on_s3(&store.url);
    let tick = |now: &str| scene.run("ingest", &["--now", now]);
    let idle_requests = |now: &str| {
        let before = store.seen("").len();
        tick(now).ends(&[]);
        store.seen("").len() - before
    };
    fill_hours(&scene, 100);
    tick("2026-03-01T01:05").ends(&["loaded"]);
    let at_first = idle_requests("2026-03-01T02:04");
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 00:59:59.9999', 'late', 1)");
    assert_eq!(tick("2026-03-01T02:05").ends(&["loaded"; 2]).each("rows"), ["2", "1"]);
    scene.run("delete", &["--interval", "2026-03-01T05"]).ends(&["cleared"]);

    // The hour from 01:00 is read again, and the deleted one is left alone.
    tick("2026-03-04T02:05").ends(&[vec!["unchanged"], vec!["loaded"; 71]].concat());
    assert_eq!(druid::scan(&scene.name, &["sku"]).len(), 74);
    assert!(druid::tasks(&scene.name).len() < 12);
    assert_eq!(idle_requests("2026-03-04T02:30"), at_first);
    let status = scene.run("status", &["--now", "2026-03-04T05:05"]);
    assert_eq!(status.each("interval").last().unwrap(), "2026-03-04T02:00:00.000Z/2026-03-04T05:00:00.000Z");
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_backfill_goes_on_past_a_bad_chunk_and_resumes() {
    let scene = scheduled("", "start = '2026-03-01'\ncatchup = false");
    let rules = json!([{"type": "dropByInterval", "interval": "2026-01-01/2026-03-01T02"}]);
    druid::call(&format!("/druid/coordinator/v1/rules/{}", scene.name), Some(&rules));
    fill_hours(&scene, 24);
    scene.sqlite("UPDATE prices SET price = 'free' WHERE price = 10; DELETE FROM prices WHERE price = 7");
    let backfill = || scene.run("backfill", &["--now", "2026-03-01T20:30", "--parallel", "8"]);
    let outcomes = backfill().fails(3, &["\"free\"", "20/20 chunks"]).json["chunks"].to_string();
    let count = |outcome: &str| outcomes.matches(&format!("\"{outcome}\"")).count();
    assert_eq!(["expired", "empty", "failed", "loaded"].map(count), [2, 1, 1, 16]);

    let drawn =
        String::from_utf8(scene.bare(&["status", "job.toml", "--now", "2026-03-01T22:30"]).output().unwrap().stdout)
            .unwrap();
    assert!(
        drawn.contains("Sun 2026-03-01 xx xx ██ ██ ██ ██ ██ -- ██ ██ !! ██ ██ ██ ██ ██ ██ ██ ██ ██ .. ..\n"),
        "{drawn}"
    );

    scene.sqlite("UPDATE prices SET price = 10 WHERE price = 'free'");
    backfill().ends(&["empty", "loaded"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_backfill_yields_to_the_current_hour() {
    let mut scene = scheduled("", "start = '2026-03-01T08'");
    fill_hours(&scene, 11);
    let (decide, has_stalled, go_on) = stall("segments?full");
    let proxy = Proxy::before_druid(&mut scene, decide);
    let current = scene.start("ingest", &["--interval", HOUR]);
    has_stalled.wait();
    scene.druid = scene.druid.replace(&proxy.url, &url(18888));
    let backfill = scene.start("backfill", &["--now", "2026-03-01T11:30"]);
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(druid::tasks(&scene.name).is_empty());
    drop(go_on);
    Ran::of(current).ends(&["loaded"]);
    Ran::of(backfill).ends(&["loaded"; 2]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_backfill_goes_on_past_a_timeout_and_completes_an_hour_that_was_read_early() {
    let scene = Scene::new(
        "datasource = '{name}'\ntime = 'at'\nengine = 'direct'\ncolumns = { at = 'timestamp', n = 'long' }
         source = { database = 'pg', query = 'SELECT at, slow(n) AS n FROM t' }",
    )
    .with_postgres();
    scene.pg("CREATE TABLE t AS SELECT timestamptz '2026-03-01 00:00Z' + n * interval '1 hour' AS at, n FROM generate_series(0, 5) n;
         CREATE FUNCTION slow(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
         AS $$ BEGIN IF n = 4 THEN RAISE query_canceled; END IF; RETURN n; END $$");
    scene.ingest("2026-03-01T00", &["--now", "2026-03-01T00:30"]).ends(&["loaded"]);
    scene.pg("INSERT INTO t VALUES ('2026-03-01 00:45Z', 9)");
    scene.run("backfill", &["--interval", "2026-03-01T00/PT6H"]).fails(4, &["04:00", "is as it was"]);
    assert_eq!(scene.states(), ["loaded", "loaded", "loaded", "loaded", "failed", "loaded"]);
    assert_eq!(druid::scan(&scene.name, &["n"]).len(), 6);
}
