//! Druid's rows against the source's, value by value, for each source, format and store.

use serde_json::{Value, json};

use crate::support::{HOUR, HOUR_MILLIS, Scene, druid, postgres, url};

const COLUMNS: &str = r#"
[columns]
select = "long"
time = "timestamp"
group = "string"
"Unit Price.net" = "decimal(18,4)"
exact = { type = "decimal(24,4)", as = "string" }
weight = { type = "decimal(9,3)", as = "double" }
ratio = "double"
null = "boolean"
seen = "timestamp"
day = "date"
member = "string"
nothing = "long"
"#;

const TABLE: &str = r#"("select" bigint, "time" timestamptz, "group" text, "Unit Price.net" numeric(18,4), exact WIDE,
    weight numeric(9,3), ratio float8, "null" boolean, seen timestamp, "day" date, member numeric(8,2), "nothing" int, unpinned int)"#;

const ROWS: &str = r#"
    (-9223372036854775808, '2026-03-01 10:00:00+00', '', 167772.17, '1234567890123456.7891', 0.001, 0.1, true,
     '1969-12-31 23:59:59.9995', '1969-12-31', 1042, NULL, 1),
    (9223372036854775807, '2026-03-01 19:20:00+09', NULL, -0.0001, '-0.5', -999999.999, -1.7976931348623157e308, false,
     '9999-12-31 23:59:59.999999', '2026-03-01', 10.50, NULL, 2),
    (NULL, '2026-03-01 10:40:00.0005+00', ' it''s "null", \ 😀
Ａ', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 3),
    (9223372036854775807, '2026-03-01 10:59:59.999999+00', 'NULL', 0, '0', 0, 5e-324, true, '2026-03-01', '0001-01-01', 0, NULL, 4),
    (9223372036854775807, '2026-03-01 10:59:59.999999+00', 'NULL', 0, '0', 0, 5e-324, true, '2026-03-01', '0001-01-01', 0, NULL, 5),
    (1, '2026-03-01 09:59:59.999999+00', 'before', 1, '1', 1, 1, true, NULL, NULL, 1, 1, 6),
    (1, '2026-03-01 11:00:00+00', 'after', 1, '1', 1, 1, true, NULL, NULL, 1, 1, 7),
    (1, NULL, 'no time', 1, '1', 1, 1, true, NULL, NULL, 1, 1, 8)"#;

const FIELDS: [&str; 12] = [
    "select",
    "__time",
    "group",
    "Unit Price.net_e4",
    "exact",
    "weight",
    "ratio",
    "null",
    "seen",
    "day",
    "member",
    "nothing",
];

fn expected() -> Value {
    let at = |millis: i64| HOUR_MILLIS + millis;
    let last = json!([
        i64::MAX,
        at(3_599_999),
        "NULL",
        0,
        "0.0000",
        0.0,
        5e-324,
        1,
        1_772_323_200_000i64,
        -62_135_596_800_000i64,
        "0",
        null
    ]);
    json!([
        [i64::MIN, at(0), "", 1_677_721_700, "1234567890123456.7891", 0.001, 0.1, 1, -1, -86_400_000, "1042", null],
        [
            i64::MAX,
            at(1_200_000),
            null,
            -1,
            "-0.5000",
            -999_999.999,
            f64::MIN,
            0,
            253_402_300_799_999i64,
            1_772_323_200_000i64,
            "10.5",
            null
        ],
        [null, at(2_400_000), " it's \"null\", \\ 😀\nＡ", null, null, null, null, null, null, null, null, null],
        last,
        last,
    ])
}

/// Gives the digest.
fn load_and_compare(database: &str, settings: &str, on_s3: bool) -> String {
    let job = format!(
        "datasource = '{{name}}'\ntime = 'time'\n{settings}\n[source]\ndatabase = '{database}'\ntable = '{{name}}'{COLUMNS}"
    );
    let scene = if on_s3 { Scene::new(&job).on_s3(&url(18333)) } else { Scene::new(&job) };
    let create = format!("CREATE TABLE {0} {TABLE}; INSERT INTO {0} VALUES {ROWS}", scene.name);
    match database {
        "pg" => drop(postgres(&create.replace("WIDE", "numeric"))),
        _ => scene.sqlite(&create.replace("WIDE", "text")),
    }
    let ran = scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert!(ran.stderr.contains("1 rows of the source have a null `time`"), "{}", ran.stderr);
    assert_eq!(json!(druid::scan(&scene.name, &FIELDS)), expected(), "{database} {settings} {on_s3}");
    ran.each("digest").remove(0)
}

fn every_format_and_store(database: &str) {
    let formats = ["", "format = 'json'", "format = 'json'\ncompression = 'gzip'", "engine = 'direct'"];
    let digests: Vec<String> = std::thread::scope(|scope| {
        let each = [false, true]
            .map(|on_s3| scope.spawn(move || formats.map(|format| load_and_compare(database, format, on_s3))));
        each.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    // The same rows have the same digest from every source.
    assert_eq!(digests, ["a91d7c46c143e9d73f387092ca848072"; 8]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn postgres_rows_arrive_exactly() {
    every_format_and_store("pg");
}

#[test]
#[ignore = "needs scripts/stack"]
fn sqlite_rows_arrive_exactly() {
    every_format_and_store("lite");
}
