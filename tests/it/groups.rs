//! `[group]`, against PostgreSQL's GROUP BY.

use crate::support::{HOUR, PRICES_JOB, Scene, druid, lines};

#[test]
#[ignore = "needs scripts/stack"]
fn the_sample_job_equals_group_by() {
    let scene = Scene::sample("revenue").with_postgres();
    scene.pg_sample("quotes.sql", &[(":rows", "300000")]);
    let loaded = scene.ingest(HOUR, &["--engine", "direct"]).ends(&["loaded"]);
    assert_eq!(loaded.each("rows_in"), ["300000"]);
    let expected = scene.pg(
        "SELECT (1000 * extract(epoch FROM date_bin('10 min', quoted_at, '2026-01-01')))::bigint, region, member_tier, count(*),
                count(sale_price), count(DISTINCT sku), (100 * sum(coalesce(sale_price, list_price) * quantity))::bigint,
                (100 * min(list_price))::bigint, (100 * max(list_price))::bigint, round(100 * avg(list_price))
         FROM quotes GROUP BY 1, 2, 3",
    );
    assert!(expected.iter().any(|row| row[2].is_none()));
    let fields = [
        "__time",
        "region",
        "member_tier",
        "quotes",
        "on_sale",
        "skus",
        "revenue_e2",
        "cheapest_e2",
        "dearest_e2",
        "mean_price_e2",
    ];
    assert_eq!(lines(druid::scan(&scene.name, &fields)), lines(expected));
}

#[test]
#[ignore = "needs scripts/stack"]
fn many_groups_spill_and_pieces_give_the_digest_of_the_whole() {
    let tail = r#"
        [columns]
        at = "timestamp"
        a = "string"
        b = "long"
        price = "decimal(12,2)"
        weight = "decimal(9,3)"
        ratio = "double"
        [group]
        by = ["a", "b"]
        [group.metrics]
        cost = "sum(price * weight * 1.5)"
        ratios = "sum(ratio)"
        kinds = "count(DISTINCT weight)"
        dear = "count(*) FILTER (WHERE price > 50)"
        last = "max(at)"
        first_name = "min(a || 'x')"
        each = { sql = "max(price / 3)", type = "decimal(12,4)", round = true }"#;
    let head = "datasource = '{name}'\ntime = 'at'\nengine = 'direct'\n";
    let mut scene = Scene::new(&format!("{head}[source]\ndatabase = 'pg'\ntable = 't'\n{tail}")).with_postgres();
    scene.pg("CREATE TABLE t AS SELECT timestamptz '2026-03-01 10:00Z' + n * interval '1 ms' AS at,
            CASE n % 7 WHEN 0 THEN NULL WHEN 1 THEN '' ELSE 'a' || n % 7 END AS a, nullif(n % 9001, 5) AS b,
            nullif(n % 10007, 3) / 100.0 AS price, n % 11 / 1000.0 AS weight, sqrt(n)::float8 * (n % 3 - 1) AS ratio
         FROM generate_series(1, 200000) n");
    scene.ingest(HOUR, &["--memory", "32MiB"]).ends(&["loaded"]);
    let expected = scene.pg(
        "SELECT a, b, (sum(price * weight * 1.5) * 1e6)::bigint, count(DISTINCT weight), count(*) FILTER (WHERE price > 50),
                (1000 * extract(epoch FROM max(at)))::bigint, min(a || 'x'), round(max(price / 3) * 1e4) FROM t GROUP BY 1, 2",
    );
    let served = druid::scan(&scene.name, &["a", "b", "cost_e6", "kinds", "dear", "last", "first_name", "each_e4"]);
    assert!(lines(served) == lines(expected));

    let piece = |name: &str, filter: &str| {
        format!("[inputs.{name}]\ndatabase = 'pg'\nquery = 'SELECT * FROM t WHERE {filter} ORDER BY ratio'\n")
    };
    scene.job = format!("{head}{}{}{tail}", piece("low", "ratio < 100"), piece("high", "ratio >= 100"));
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_overflow_is_an_error_and_the_shrink_guard_counts_rows_before_grouping() {
    let mut scene = Scene::prices("direct");
    let plain = scene.job.clone();
    scene.job += "[group]\nmetrics = { total = 'sum(price)' }";
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served(&["total_e2"]), ["10h 774"]);
    scene.sqlite("DELETE FROM prices WHERE sku <> 'tea' OR sku IS NULL");
    scene.ingest(HOUR, &[]).fails(3, &["from 4 rows to 1"]);

    scene.sqlite(
        "INSERT INTO prices SELECT at, sku, 5e18 FROM prices, (VALUES (1), (2)); DELETE FROM prices WHERE price < 5",
    );
    for (metric, why) in [("sum(price)", "too large"), ("max(price * 2)", "conversion")] {
        scene.job = format!("{}[group]\nmetrics = {{ total = '{metric}' }}", plain.replace("decimal(8,2)", "long"));
        scene.ingest(HOUR, &["--allow-shrink", "--allow-schema-change"]).fails(3, &[why]);
    }
}

#[test]
fn a_job_that_cannot_be_right_is_refused_before_any_row_is_read() {
    for (head, tail, why) in [
        ("mode = 'upsert'\nkey = 'sku'", "[group]\nby = 'sku'", "only the changes"),
        ("mode = 'upsert'\nkey = 'sku'", "[cluster]\ndimensions = 'sku'\nmetrics = 'price'", "only the changes"),
        ("mode = 'upsert'\nkey = 'sku'\ntransform = 'SELECT 1'", "", "reads one source"),
        ("", "[group]\nby = 'skew'", "did you mean `sku`"),
        ("", "[group]\nby = 'at'", "grouped by `every`"),
        ("", "[group]\nby = 'sku'\nevery = '7m'", "must divide"),
        ("", "[group]\nmetrics = { m = 'sum(cost)' }", "cost"),
        ("", "[group]\nmetrics = { m = 'sum(price) / 2' }", "must be one count"),
        ("", "[group]\nmetrics = { m = 'sum(price +)' }", "metric `m`"),
        ("", "[group]\nmetrics = { m = 'sum(sku)' }", "only numbers"),
        ("", "[group]\nmetrics = { m = 'sum(price - min(price))' }", "one row alone"),
        ("", "[group]\nmetrics = { m = 'sum(price / 3)' }", "how many places"),
        ("", "[group]\nby = 'sku'\nmetrics = { sku = 'count(*)' }", "same name"),
        ("", "[cluster]\ndimensions = 'price'\nmetrics = 'sku'", "not held as a number"),
        ("", "[cluster]\ndimensions = 'sku'\nmetrics = 'price'\ntolerance = 5.0", "such as 0.005"),
        ("partition_by = 'price'", "", "only by strings"),
        ("transform = 'SELECT * FROM source'", "", "pins its own `columns`"),
    ] {
        Scene::new(&format!("{head}\n{PRICES_JOB}{tail}")).ingest(HOUR, &[]).fails(2, &[why]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_chunks_groups_are_the_same_when_its_times_are_not_read() {
    let job = PRICES_JOB.replace("\"lite\"", "'pg'") + "[group]\nby = 'sku'\nmetrics = { total = 'sum(price)' }";
    let scene = Scene::new(&job).with_postgres().into_table();
    scene.pg("CREATE TABLE prices (at timestamptz NOT NULL, sku text, price numeric);
              INSERT INTO prices VALUES ('2026-03-01 09:59:59.999999', 'tea', 1), ('2026-03-01 10:00', 'tea', 2),
                                        ('2026-03-01 10:59:59.999999', 'tea', 4), ('2026-03-01 11:00', NULL, 8)");
    assert!(scene.ingest(HOUR, &["--dry-run"]).json["sql"][0].as_str().unwrap().starts_with("COPY (SELECT \"sku\""));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.pg_lines("TABLE {name}"), ["2026-03-01 10:00:00+00|tea|6.00"]);
    scene.ingest("2026-03-01T09/PT3H", &[]).ends(&["loaded", "unchanged", "loaded"]);
    scene.pg("UPDATE prices SET price = 4.001 WHERE price = 4");
    scene.ingest(HOUR, &[]).fails(3, &["`price`", "of the read: sku = "]);
}
