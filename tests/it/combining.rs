//! Several inputs, transforms and hooks.

use polars_core::prelude::DataType;
use segmill::query::Query;
use segmill::schema::{Column, Schema, Type};
use segmill::transform::{Pinner, Scalar, Window};

use crate::support::{HOUR, Scene, druid, lines, sample_data};

fn with_sample_prices(scene: Scene) -> Scene {
    scene.sqlite(&format!("DROP TABLE prices; {}", sample_data("prices.sql")));
    scene
}

fn count(scene: &Scene, from: &str) -> i64 {
    scene.database().query_row(&format!("SELECT count(*) FROM {from}"), [], |row| row.get(0)).unwrap()
}

#[test]
#[ignore = "needs scripts/stack"]
fn each_input_is_pinned_before_they_are_concatenated() {
    let scene = Scene::new(
        "datasource = '{name}'\ntime = 'at'\nengine = 'direct'\ncolumns = { at = 'timestamp', member = 'string' }
         [inputs]\na = { database = 'pg', table = 't' }\nb = { database = 'lite', table = 't' }\nc = { files = 'c.csv' }",
    )
    .with_postgres();
    scene.pg(
        "CREATE TABLE t AS SELECT timestamptz '2026-03-01 10:00' AS at, member FROM (VALUES (1042), (NULL)) v (member)",
    );
    scene.sqlite(
        "CREATE TABLE t (at, member); INSERT INTO t VALUES ('2026-03-01 10:01', 'nomember'), ('2026-03-01 10:01', 7.0)",
    );
    scene.write("c.csv", "at,member\n2026-03-01 10:02,007\n2026-03-01 11:02,later\n");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served(&["member"]), ["10h \"007\"", "10h \"1042\"", "10h \"7\"", "10h \"nomember\"", "10h null"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_sample_join_is_exact_and_rounds_only_when_asked() {
    let mut scene = with_sample_prices(Scene::sample("gross_prices"));
    scene.sqlite(
        "DELETE FROM prices WHERE store_id > 0; INSERT INTO prices (seen_at, sku, store_id, price) VALUES
        ('2026-03-01 10:00', 'a', 1, 0.5), ('2026-03-01 10:00', 'b', 2, 19.99), ('2026-03-01 10:00', 'free', 2, 0),
        ('2026-03-01 11:00', 'c', 99, 1), ('2026-03-01 12:00', 'later', 1, 1)",
    );
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["loaded"; 2]);
    assert_eq!(
        lines(druid::scan(&scene.name, &["sku", "country", "gross_e2"])),
        ["a|DE|60", "b|CH|2161", "c|null|null"]
    );
    let rounding = scene.job.clone();
    scene.job = rounding.replace(", round = true", "");
    scene.ingest(HOUR, &[]).fails(3, &["0.595", "round = true"]);
    scene.job = rounding.replace("SELECT seen_at,", "SELECT seen_at + INTERVAL '1 hour' AS seen_at,");
    scene.ingest(HOUR, &[]).fails(3, &["a row outside"]);
    scene.job = rounding.replace("AS gross", "AS net");
    scene.ingest(HOUR, &[]).fails(2, &["`net`, which is not pinned"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_large_input_is_streamed_unless_the_transform_needs_it_whole() {
    let job = |transform: &str| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\nengine = 'direct'\ntransform = '{transform}'\ncolumns = {{ at = 'timestamp', n = 'long' }}
             [source]\ndatabase = 'pg'\ncolumns = {{ at = 'timestamp', n = 'long' }}
             query = \"SELECT timestamptz '2026-03-01 10:00Z' AS at, generate_series(1, 700000) AS n\""
        )
    };
    let mut scene = Scene::new(&job("SELECT at, n * 2 AS n FROM source WHERE n % 7 = 0"));
    assert_eq!(scene.ingest(HOUR, &["--memory", "32MiB"]).each("rows"), ["100000"]);
    scene.job = job("SELECT at, sum(n) AS n FROM source GROUP BY at");
    scene.ingest(HOUR, &["--memory", "32MiB"]).fails(2, &["needs this input whole"]);
    scene.ingest(HOUR, &["--allow-shrink"]).ends(&["loaded"]);
    assert_eq!(scene.served(&["n"]), ["10h 245000350000"]);
}

#[test]
fn a_table_is_split_only_where_the_pieces_make_up_the_whole() {
    let columns = |other: &str| [Column::new("k", Type::Long), Column::new(other, Type::Long)];
    let tables = [("a", &columns("x")[..]), ("b", &columns("y")[..])];
    for (sql, splittable) in [
        ("SELECT k, x * 2 AS z, 'c' AS c FROM a WHERE x > 1.5 ORDER BY k", &[0][..]),
        ("SELECT x, y FROM a JOIN b USING (k)", &[0, 1]),
        ("SELECT x, y FROM a LEFT JOIN b ON a.k = b.k", &[0]),
        ("SELECT x, y FROM a FULL JOIN b ON a.k = b.k", &[]),
        ("SELECT x, most FROM a JOIN (SELECT k, max(y) AS most FROM b GROUP BY k) c USING (k)", &[0]),
        ("SELECT a.x, c.x AS z FROM a JOIN a c USING (k)", &[]),
        ("SELECT x FROM a UNION ALL SELECT y AS x FROM b", &[]),
        ("SELECT DISTINCT x FROM a", &[]),
        ("SELECT x FROM a LIMIT 5", &[]),
        ("SELECT sum(x) AS s FROM a", &[]),
        ("SELECT count(*) AS n FROM a", &[]),
        ("SELECT x - avg(x) OVER (PARTITION BY k) AS d FROM a", &[]),
        ("SELECT x FROM a WHERE x IN (SELECT k FROM a)", &[]),
    ] {
        let found = Query::new(sql, &tables, chrono_tz::UTC).map(|query| query.splittable);
        assert_eq!(found.as_deref(), Ok(splittable), "{sql}");
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn on_change_follows_only_a_change_and_stays_owed_until_it_has_run() {
    let scene = with_sample_prices(Scene::sample("best_prices"));
    let plan = scene.ingest(HOUR, &["--dry-run"]).json["sql"].to_string();
    assert!(
        ["-- before", "JOIN best", "-- after", "INSERT INTO published"].iter().all(|text| plan.contains(text)),
        "{plan}"
    );
    assert_eq!(count(&scene, "sqlite_master WHERE name = 'published'"), 0);

    scene.sqlite("CREATE TABLE published (wrong)");
    let failed =
        scene.ingest("2026-03-01", &["--engine", "direct"]).fails(2, &["`on_change` hook", "load itself stands"]);
    assert!(failed.json["chunks"].to_string().contains("loaded"));
    scene.sqlite("DROP TABLE published");
    for _ in 0..2 {
        assert!(!scene.ingest("2026-03-01", &[]).each("outcome").contains(&"loaded".to_owned()));
        assert_eq!(count(&scene, "published WHERE since LIKE '2026-03-01T%'"), 1);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn after_always_runs_on_the_connection_of_before_and_only_hooks_may_write() {
    let job = |query: &str| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\nengine = 'direct'\ncolumns = {{ at = 'timestamp', n = 'long' }}\n[source]\ndatabase = 'pg'
             before = 'CREATE TEMP TABLE made AS SELECT {{{{start}}}} AS at, 1 AS n'
             after = 'INSERT INTO log SELECT n FROM made'\nquery = '{query}'"
        )
    };
    let mut scene = Scene::new(&job("SELECT * FROM made")).with_postgres();
    scene.pg("CREATE TABLE log (n int); CREATE SEQUENCE s");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    for (query, code, why) in [
        ("SELECT at, nextval($$s$$) AS n FROM made", 2, "Only hooks may write"),
        ("SELECT at, n / 2.0 AS n FROM made", 3, "fraction"),
        ("SELECT at, missing FROM made", 2, "missing"),
    ] {
        scene.job = job(query);
        scene.ingest(HOUR, &[]).fails(code, &[why]);
    }
    assert_eq!(lines(scene.pg("SELECT count(*) FROM log")), ["4"]);
}

#[test]
fn expressions_give_what_sql_gives_or_are_refused() {
    let pinned =
        [("t", "timestamp"), ("d", "date"), ("p", "decimal(12,3)"), ("q", "long"), ("x", "double"), ("s", "string")];
    let schema = Schema::timeless(
        pinned.map(|(name, pinned)| Column::new(name, pinned.parse().unwrap())).to_vec(),
        chrono_tz::Europe::Berlin,
    );
    let answer = |sql: &str| {
        let mut pinner = Pinner::new(&schema, Window::All);
        pinner.admit_unseen(1);
        for (column, text) in ["2026-03-01 23:30Z", "2026-03-02", "0.125", "-7", "2.5", "10"].into_iter().enumerate() {
            pinner.extend(column, std::iter::once(Scalar::Text(text)));
        }
        let query = Query::new(sql, &[("a", &schema.columns)], schema.zone)?;
        let result = query.run(vec![pinner.take_frame().unwrap()]).map_err(|error| error.message)?;
        Ok::<_, String>(
            result.columns()[0].cast(&DataType::String).unwrap().str().unwrap().get(0).unwrap_or("null").to_owned(),
        )
    };
    for (expression, expected) in [
        ("p * p * 1.5", "0.0234375"),
        ("ROUND(p, 2)", "0.130"),
        ("ROUND(-p, 2) + ROUND(q, -1)", "-10.130"),
        ("CAST(p AS DECIMAL(10,2))", "0.13"),
        ("CAST(x AS BIGINT)", "3"),
        ("MOD(q, 2) + q % 2", "-2"),
        ("p IN (2.5, 0.125)", "true"),
        ("x NOT IN (2.50)", "false"),
        ("POWER(q, 30) > 0", "true"),
        ("p / NULLIF(q + 7, 0)", "null"),
        ("t::date", "2026-03-02"),
        ("t >= DATE '2026-03-02'", "true"),
        ("t BETWEEN '2026-03-02' AND TIMESTAMP '2026-03-02 00:45:00'", "true"),
        ("CAST(t AS DATE) = d", "true"),
    ] {
        assert_eq!(answer(&format!("SELECT {expression} AS v FROM a")).as_deref(), Ok(expected), "{expression}");
    }
    for (sql, why) in [
        ("s + 1 AS v FROM a", "needs numbers"),
        ("q % 0 AS v FROM a", "NULLIF"),
        ("1 / (x - x) AS v FROM a", "NULLIF"),
        ("DIV(q, 2) AS v FROM a", "towards zero"),
        ("(p / 3) * (p / 7) AS v FROM a", "36 decimal places"),
        ("CAST(t AS TIMESTAMP) AS v FROM a", "Europe/Berlin"),
        ("t >= d AS v FROM a", "Europe/Berlin"),
        ("avg(q) OVER (ORDER BY t) AS v FROM a", "ordered window"),
        ("a.q FROM a LEFT JOIN a b ON a.q = b.q AND b.p > 1", "outer join"),
    ] {
        assert!(
            answer(&format!("SELECT {sql}")).is_err_and(|error| error.contains(why)),
            "{sql}: {:?}",
            answer(&format!("SELECT {sql}"))
        );
    }
}

#[test]
fn an_input_with_no_time_gets_the_chunks_bounds() {
    let scene = Scene::new(
        "datasource = 'x'\ntime = 'at'\ntransform = 'SELECT at FROM source'\ncolumns = { at = 'timestamp' }
         [source]\ndatabase = 'lite'\nwhole = true\nquery = 'SELECT {{start}} AS at'\ncolumns = { at = 'timestamp' }",
    );
    assert!(scene.ingest("2026-03-01T10/PT2H", &["--dry-run"]).json["sql"].to_string().contains("2026-03-01T10:00"));
}
