//! The contract that every engine keeps, on every Druid release, and PostgreSQL too.

use serde_json::json;

use crate::support::{FIRST_PRICES, HOUR, Scene, druid, wait_until};

macro_rules! on_each_engine {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs scripts/stack"]
            fn indexer() {
                super::$test(super::Scene::prices("indexer"));
            }

            #[test]
            #[ignore = "needs scripts/stack"]
            fn direct() {
                super::$test(super::Scene::prices("direct"));
            }

            #[test]
            #[ignore = "needs scripts/stack"]
            fn postgres() {
                super::$test(super::Scene::prices(crate::support::TABLE));
            }
        }
    )*};
}

on_each_engine!(
    a_fix_of_one_string_is_served_on_exit_and_nothing_else_is_published,
    an_hour_is_repaired_inside_a_day_segment,
    a_chunk_shrinks_or_is_cleared_only_when_allowed,
    unchanged_is_trusted_only_while_it_is_served,
    many_chunks_share_a_task_and_a_bad_one_stops_them_all,
    chunks_follow_the_jobs_zone,
    a_column_that_is_not_to_be_loaded_never_is,
);

/// Druid's tasks, or the transactions that put the table's partitions in place.
fn publications(scene: &Scene) -> usize {
    match scene.has_table() {
        true => {
            scene.pg_lines("SELECT DISTINCT xmin::text FROM pg_inherits WHERE inhparent = to_regclass('{name}')").len()
        }
        false => druid::tasks(&scene.name).len(),
    }
}

/// Druid's used segments, or the table's partitions with any shadows.
fn pieces(scene: &Scene) -> usize {
    match scene.has_table() {
        true => scene.pg_lines("SELECT 1 FROM pg_tables WHERE tablename ~ '^{name}_'").len(),
        false => druid::segments(&scene.name).len(),
    }
}

/// Replaces the hour or the day with lines of `at,sku,price_e2`, as another loader would.
fn load_foreign(scene: &Scene, granularity: &str, csv: &str) {
    if !scene.has_table() {
        return druid::load_foreign(&scene.name, granularity, csv);
    }
    scene.pg(&format!(
        "CREATE TABLE IF NOT EXISTS {{name}} (at timestamptz, sku text, price numeric); DELETE FROM {{name}};
         INSERT INTO {{name}} SELECT f[1]::timestamptz, f[2], f[3]::numeric / 100
         FROM string_to_table('{csv}', chr(10)) AS line, string_to_array(line, ',') AS f"
    ));
}

fn a_fix_of_one_string_is_served_on_exit_and_nothing_else_is_published(scene: Scene) {
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["loaded"]).each("version"), ["1"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["unchanged"]).each("version"), ["1"]);
    assert_eq!(scene.staged_files().len(), 1);

    // Druid cannot see a microsecond, so there this is stored and not published.
    scene.sqlite("UPDATE prices SET at = '2026-03-01 10:00:00.000001' WHERE sku = 'tea'");
    let outcome = if scene.has_table() { "loaded" } else { "unchanged" };
    assert_eq!(scene.ingest(HOUR, &[]).ends(&[outcome]).each("version"), ["2"]);
    assert_eq!(publications(&scene), 1);

    scene.sqlite("UPDATE prices SET sku = 'chai' WHERE sku = 'tea'");
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["loaded"]).each("version"), ["3"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES.replace("tea", "chai"));
    assert_eq!(pieces(&scene), 1, "the old segment is retired");

    assert_eq!(scene.ingest(HOUR, &["--force"]).ends(&["loaded"]).each("version"), ["4"]);
    wait_until("every task has succeeded", || {
        scene.has_table() || druid::tasks(&scene.name).iter().all(|task| task["statusCode"] == "SUCCESS")
    });
}

fn an_hour_is_repaired_inside_a_day_segment(scene: Scene) {
    load_foreign(&scene, "day", "2026-03-01T09:00Z,before,1\n2026-03-01T10:00Z,bad,2\n2026-03-01T11:00Z,after,3");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), format!("before=1 {FIRST_PRICES} after=3"));
    assert!(scene.has_table() || pieces(&scene) == 2, "the day still serves the other hours");
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);

    // With no version in the ledger, the guard counts Druid's rows.
    scene.ingest("2026-03-01T11", &[]).fails(3, &["from 1 rows to 0"]);
    scene.ingest("2026-03-01T11/PT2H", &["--allow-shrink"]).ends(&["cleared", "empty"]);
    assert_eq!(scene.served_prices(), format!("before=1 {FIRST_PRICES}"));
}

fn a_chunk_shrinks_or_is_cleared_only_when_allowed(scene: Scene) {
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.sqlite("DELETE FROM prices WHERE sku IS NOT 'tea'");
    scene.ingest(HOUR, &[]).fails(3, &["from 4 rows to 1", "--allow-shrink"]);
    scene.sqlite("DELETE FROM prices");
    scene.ingest(HOUR, &[]).fails(3, &["from 4 rows to 0"]);
    assert_eq!((scene.served_prices().as_str(), scene.staged_files().len()), (FIRST_PRICES, 1));
    assert_eq!(scene.states(), ["failed"]);

    scene.ingest(HOUR, &["--allow-shrink"]).ends(&["cleared"]);
    assert_eq!(scene.served_prices(), "");
    assert_eq!(scene.states(), ["cleared"]);
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 10:00', 'back', 1)");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "back=100");
}

fn unchanged_is_trusted_only_while_it_is_served(scene: Scene) {
    scene.sqlite("DELETE FROM prices WHERE sku IS NOT 'tea'");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    // The same figures, and another string.
    load_foreign(&scene, "hour", "2026-03-01T10:00Z,foreign,450");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "tea=450");

    if scene.has_table() {
        crate::support::postgres(&format!("VACUUM (FULL, FREEZE) {0}.{0}", scene.name));
    } else {
        assert_eq!(druid::outcome(&druid::submit(&druid::compaction(&scene.name, "day"))), "SUCCESS");
        druid::await_newest(&scene.name);
    }
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);

    if scene.has_table() {
        scene.pg("DROP TABLE {name}");
    } else {
        let path = format!("/druid/coordinator/v1/datasources/{}/markUnused", scene.name);
        druid::call(&path, Some(&json!({"interval": druid::ALL_TIME})));
    }
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "tea=450");
}

fn many_chunks_share_a_task_and_a_bad_one_stops_them_all(scene: Scene) {
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 12:00', 'late', 'n/a'), ('2026-03-01 15:00', 'last', 2)");
    scene.ingest("2026-03-01T10/PT3H", &[]).fails(3, &["`price`", "\"n/a\"", "row 5", "Nothing was published"]);
    assert_eq!((publications(&scene), scene.staged_files().len()), (0, 0));

    scene.sqlite("UPDATE prices SET price = 1 WHERE sku = 'late'");
    scene.ingest("2026-03-01T10/PT3H", &[]).ends(&["loaded", "empty", "loaded"]);
    assert_eq!(publications(&scene), 1);
    assert_eq!(scene.served_prices(), format!("{FIRST_PRICES} late=100"));
    scene.ingest("2026-03-01T15", &[]).ends(&["loaded"]);
    assert_eq!(scene.states(), ["loaded", "empty", "loaded", "missing", "loaded"]);
}

fn chunks_follow_the_jobs_zone(mut scene: Scene) {
    scene.job = format!("granularity = 'day'\ntimezone = 'Europe/Berlin'\n{}", scene.job);
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-28 23:59', 'a', 1), ('2026-03-29 23:59', 'b', 2), ('2026-03-30 00:00', 'c', 3)");
    scene.ingest("2026-03-28/P3D", &[]).ends(&["loaded"; 3]);
    let mut intervals: Vec<String> = match scene.has_table() {
        true => scene.pg_lines(
            r"SELECT regexp_replace(pg_get_expr(relpartbound, oid), '.*''(\S+) (\S+)\+00.*''(\S+) (\S+)\+00.*', '\1T\2.000Z/\3T\4.000Z')
              FROM pg_class WHERE relname ~ '^{name}_' AND relispartition",
        ),
        false => druid::segments(&scene.name).iter().map(|s| s["interval"].as_str().unwrap().into()).collect(),
    };
    intervals.sort();
    let bounds = ["27T23", "28T23", "29T22", "30T22"].map(|bound| format!("2026-03-{bound}:00:00.000Z"));
    assert_eq!(intervals, bounds.windows(2).map(|pair| pair.join("/")).collect::<Vec<_>>());
    assert_eq!(scene.served_prices(), "a=100 b=200 c=300");
}

fn a_column_that_is_not_to_be_loaded_never_is(mut scene: Scene) {
    scene.job =
        scene.job.replace("sku = \"string\"\nprice = \"decimal(8,2)\"", "sku = { type = 'string', load = false }");
    scene.sqlite("UPDATE prices SET at = at || ':00.000123'");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    match scene.has_table() {
        true => assert_eq!(scene.pg_lines("SELECT DISTINCT json_object_keys(to_json(t)) FROM {name} t"), ["at"]),
        false => assert_eq!(druid::query(&scene.name, json!({"queryType": "scan"}))[0]["columns"], json!(["__time"])),
    }
}
