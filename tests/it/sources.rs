//! The contract that every source keeps, and what is particular to MySQL and MariaDB.

use serde_json::json;

use crate::support::{HOUR, RUNTIME, Scene, druid, lines, mysql, stack};

const COLUMNS: &str = "[columns]\nat = 'timestamp'\nid = 'long'\nname = 'string'\nprice = 'decimal(18,4)'\nratio = 'double'\nday = 'date'";
/// Times are on Seoul's clocks, nine hours ahead.
const ROWS: [[&str; 6]; 5] = [
    ["'2026-03-01 19:00:00'", "-9223372036854775807", "'Malmö 😀'", "12345678901234.5678", "0.1", "'1969-12-31'"],
    ["'2026-03-01 19:59:59.999999'", "2", "''", "-0.0001", "1e300", "'2026-02-28'"],
    ["'2026-03-01 19:30:00'", "NULL", "NULL", "NULL", "NULL", "NULL"],
    ["'2026-03-01 20:00:00'", "4", "'next'", "1", "1", "NULL"],
    ["'2026-03-01 18:59:59.999999'", "5", "'previous'", "1", "1", "NULL"],
];

fn keeps_the_contract(database: &str) {
    let mut scene = Scene::new("").with_postgres().with_mysql("");
    let (table, values) = (scene.name.clone(), ROWS.map(|row| format!("({})", row.join(", "))).join(", "));
    let run = |scene: &Scene, sql: &str| match database {
        "pg" => drop(scene.pg(&sql.replace("DATETIME", "timestamp").replace("DOUBLE", "float8"))),
        "my" => mysql(sql),
        _ => {
            scene.sqlite(&sql.replace("DECIMAL(18,4)", "TEXT").replace("12345678901234.5678", "'12345678901234.5678'"))
        }
    };
    let charset = if database == "my" { "CHARSET utf8mb4" } else { "" };
    run(
        &scene,
        &format!(
            "CREATE TABLE {table} (at DATETIME(6), id BIGINT, name VARCHAR(20), price DECIMAL(18,4), ratio DOUBLE, day DATE) {charset}"
        ),
    );
    run(&scene, &format!("INSERT INTO {table} VALUES {values}"));
    let job = |source: &str| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\ntimezone = 'Asia/Seoul'\nengine = 'direct'\n[source]\n{source}\n{COLUMNS}"
        )
    };
    let from = |relation: &str| job(&format!("database = '{database}'\n{relation}"));
    let hour = "2026-03-01T19";

    scene.job = from(&format!("table = '{table}'"));
    scene.ingest(hour, &[]).ends(&["loaded"]);
    let expected = json!([
        [
            1_772_359_200_000_i64,
            -9_223_372_036_854_775_807_i64,
            "Malmö 😀",
            123_456_789_012_345_678_i64,
            0.1,
            -86_400_000
        ],
        [1_772_361_000_000_i64, null, null, null, null, null],
        [1_772_362_799_999_i64, 2, "", -1, 1e300, 1_772_236_800_000_i64],
    ]);
    assert_eq!(json!(druid::scan(&scene.name, &["__time", "id", "name", "price_e4", "ratio", "day"])), expected);

    // A file, a query, bounds and a hook's table all give the same digest.
    let csv = ROWS.map(|row| row.map(|value| value.replace('\'', "\"").replace("NULL", "")).join(",") + "\n").concat();
    scene.write("rows.csv", format!("at,id,name,price,ratio,day\n{csv}"));
    let hooked = format!(
        "before = 'CREATE TEMPORARY TABLE copy AS SELECT * FROM {table}'\nafter = 'DROP TABLE copy'\nquery = 'SELECT * FROM copy'"
    );
    let bounded = format!("query = 'SELECT * FROM {table} WHERE at >= {{{{start}}}} AND at < {{{{end}}}};'");
    for job in [job("files = 'rows.csv'"), from(&hooked), from(&bounded)] {
        scene.job = job;
        assert_eq!(scene.ingest(hour, &[]).ends(&["unchanged"]).each("version"), ["1"], "{}", scene.job);
    }

    for (relation, code, why) in [
        ("table = 'no_such_table'".to_owned(), 2, "no_such_table"),
        (format!("query = 'SELECT at, id FROM {table}'"), 2, "no column `name`"),
        (format!("query = 'SELECT t.*, 1 AS extra FROM {table} t'"), 2, "`extra`, which is not pinned"),
        (format!("query = 'SELECT * FROM {table} WHERE at >= {{{{start}}}}'"), 3, "a row outside"),
        (format!("query = 'SELECT at, price AS id, name, price, ratio, day FROM {table}'"), 3, "it has a fraction"),
    ] {
        scene.job = from(&relation);
        scene.ingest(hour, &[]).fails(code, &[why]);
    }

    // Changes are found by their stamps, and a drafted job loads as it is.
    run(&scene, &format!("UPDATE {table} SET day = '2026-01-01'"));
    let mut upsert = Scene { postgres: scene.postgres.clone(), ..Scene::new("") };
    upsert.job = format!("mode = 'upsert'\nkey = 'id'\n{}", from(&format!("table = '{table}'\nchanged_at = 'day'")));
    std::fs::copy(scene.path("source.db"), upsert.path("source.db")).unwrap();
    upsert.upsert().ends(&["loaded"; 3]);
    upsert.upsert().ends(&[]);
    let draft = scene
        .bare(&[
            "init",
            "--database",
            database,
            "--table",
            &table,
            "--time",
            "at",
            "--datasource",
            &format!("{table}_draft"),
        ])
        .output()
        .unwrap();
    scene.job = String::from_utf8(draft.stdout).unwrap();
    assert!(
        scene.job.contains("price = \"decimal(18,4)\"") && scene.job.contains("day = \"date\""),
        "{}{:?}",
        scene.job,
        draft.stderr.escape_ascii().to_string()
    );
    assert_eq!(scene.ingest(hour, &["--engine", "direct"]).each("rows"), ["3"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn postgres_keeps_the_contract() {
    keeps_the_contract("pg");
}

#[test]
#[ignore = "needs scripts/stack"]
fn sqlite_keeps_the_contract() {
    keeps_the_contract("lite");
}

#[test]
#[ignore = "needs scripts/stack"]
fn mysql_keeps_the_contract() {
    keeps_the_contract("my");
}

#[test]
#[ignore = "needs scripts/stack"]
fn mysqls_own_types_come_out_right_or_are_named() {
    let job = |columns: &str| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\ntimezone = 'Asia/Seoul'\nengine = 'direct'\nsource = {{ database = 'my', table = '{{name}}' }}\n[columns]\nat = 'timestamp'\n{columns}"
        )
    };
    let mut scene =
        Scene::new("").with_mysql(&format!("?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", stack(&["path", "mysql/ca.crt"])));
    mysql(&format!(
        "CREATE TABLE {0} (at TIMESTAMP NULL, big BIGINT UNSIGNED, flag TINYINT(1), day DATE, bits BIT(10), size ENUM('s', 'm'),
                           old VARCHAR(9) CHARSET latin1, raw VARBINARY(2), clock TIME, single FLOAT, wide DECIMAL(40,2));
         INSERT INTO {0} VALUES ('2026-03-01 10:00', 18446744073709551614, 3, '2026-03-00', b'1000000001', 'm', 'Malmö', x'00ff', '-25:00:10', 19.99, 1.50)",
        scene.name
    ));
    let hour = format!("{HOUR}Z");
    for (column, why) in [
        ("big = 'long'", "18446744073709551614"),
        ("flag = 'boolean'", "3 is not a valid boolean"),
        ("day = 'date'", "a zero date"),
    ] {
        scene.job = job(column);
        scene.ingest(&hour, &[]).fails(3, &[why]);
    }
    scene.job = job(
        "big = 'string'\nflag = 'long'\nday = { type = 'date', on_invalid = 'null' }\nbits = 'long'\nsize = 'string'\nold = 'string'
         raw = 'string'\nclock = 'string'\nsingle = 'decimal(4,2)'\nwide = 'decimal(4,2)'",
    );
    scene.ingest(&hour, &[]).ends(&["loaded"]);
    let served = druid::scan(
        &scene.name,
        &["__time", "big", "flag", "day", "bits", "size", "old", "raw", "clock", "single_e2", "wide_e2"],
    );
    assert_eq!(lines(served), ["1772359200000|18446744073709551614|3|null|513|m|Malmö|\\x00ff|-25:00:10|1999|150"]);

    scene.postgres = scene.postgres.replace("mysql/ca.crt", "postgres-ca.pem");
    scene.ingest(&hour, &[]).fails(2, &["certificate"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn mysql_counts_zero_times_and_refuses_bounds_whose_clock_is_in_doubt() {
    let job = |source: &str| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\ntimezone = 'America/New_York'\nengine = 'direct'
             columns = {{ at = 'timestamp', n = 'long' }}\n[source]\ndatabase = 'my'\n{source}"
        )
    };
    let mut scene = Scene::new(&job("table = '{name}'")).with_mysql("");
    mysql(&format!(
        "SET sql_mode = ''; CREATE TABLE {0} (at DATETIME NOT NULL, stamp TIMESTAMP NULL, n INT);
         INSERT INTO {0} VALUES ('2026-03-01 10:00', '2026-03-01 15:00', 1), ('0000-00-00', NULL, 2)",
        scene.name
    ));
    let loaded = scene.ingest(HOUR, &[]);
    assert!(loaded.json["warnings"].to_string().contains("1 row"), "{}", loaded.json);
    assert_eq!(loaded.each("rows"), ["1"]);
    scene.job = job("query = 'SELECT at, n FROM {name} WHERE at >= {{start}} AND at < {{end}}'");
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);
    scene.job =
        job("query = 'SELECT {{start}} AS at, count(*) AS n FROM {name} WHERE stamp >= {{start}} AND stamp < {{end}}'");
    scene.ingest(HOUR, &[]).fails(2, &["computes its time"]);
    scene.job = job("table = '{name}'\nbefore = 'SET @since = {{start}}'");
    scene.ingest(HOUR, &[]).fails(2, &["bounds are in UTC"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_change_is_found_whichever_clock_stamped_it() {
    for (database, zone, now) in [
        ("pg", "UTC", "localtimestamp"),
        ("my", "Asia/Seoul", "UTC_TIMESTAMP()"),
        ("lite", "Europe/Berlin", "datetime('now')"),
    ] {
        let mut scene = Scene::new(&format!(
            "datasource = '{{name}}'\ngranularity = 'all'\ntimezone = '{zone}'\nmode = 'upsert'\nkey = 'id'\nengine = 'direct'
             source = {{ database = '{database}', table = '{{name}}', changed_at = 'stamp' }}\ncolumns = {{ id = 'long' }}"
        ))
        .with_postgres();
        scene.postgres = scene.postgres.replace("?options=", "?options=-cTimeZone%3DAmerica/New_York%20");
        let scene = scene.with_mysql("");
        let run = |sql: &str| match (database, sql.replace("{name}", &scene.name)) {
            ("pg", sql) => {
                drop(scene.pg(&format!("SET TimeZone = 'America/New_York'; {}", sql.replace("DATETIME", "timestamp"))))
            }
            ("my", sql) => mysql(&sql),
            (_, sql) => scene.sqlite(&sql),
        };
        run("CREATE TABLE {name} (id INT, stamp DATETIME)");
        for id in ["1", "2"] {
            run(&format!("INSERT INTO {{name}} VALUES ({id}, {now})"));
            assert_eq!(scene.upsert().each("rows"), [id], "{database}");
        }
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn mysql_gives_computed_values_whole_or_not_at_all() {
    let job = |zone: &str, pinned: &str, value: &str| {
        format!(
            "datasource = '{{name}}'\ngranularity = 'all'\ntimezone = '{zone}'\nengine = 'direct'\ncolumns = {{ v = '{pinned}' }}
             [source]\ndatabase = 'my'\nbefore = 'SET group_concat_max_len = 4'\nquery = 'SELECT {value} AS v FROM {{name}}'"
        )
    };
    let mut scene = Scene::new("").with_mysql("");
    mysql(&format!("CREATE TABLE {0} (flag BIT(1), name TEXT); INSERT INTO {0} VALUES (1, 'longer')", scene.name));
    scene.job = job("UTC", "string", "GROUP_CONCAT(name)");
    scene.ingest("all", &[]).fails(3, &["cut the result short"]);
    scene.job = job("Europe/Berlin", "timestamp", "FROM_UNIXTIME(1772359200)");
    scene.ingest("all", &[]).fails(2, &["computes `v`", "UNIX_TIMESTAMP"]);
    scene.job = job("UTC", "long", "1").replace("len = 4", "len = 4; SELECT 1; SELECT * FROM no_such_table");
    scene.ingest("all", &[]).fails(2, &["the `before` hook", "no_such_table"]);
    scene.job = job("UTC", "long", "COALESCE(flag, flag)");
    scene.ingest("all", &[]).ends(&["loaded"]);
    assert_eq!(lines(druid::scan(&scene.name, &["v"])), ["1"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_long_transaction_that_the_user_cannot_see_is_waited_for_or_named() {
    let job = |database: &str, overlap: &str| {
        format!(
            "datasource = '{{name}}'\ngranularity = 'all'\nmode = 'upsert'\nkey = 'id'\nengine = 'direct'\ncolumns = {{ id = 'long' }}
             [source]\ndatabase = '{database}'\ntable = '{{name}}'\nchanged_at = 'stamp'\n{overlap}"
        )
    };
    let mut scene = Scene::new(&job("pg", "overlap = '0s'")).with_postgres().with_mysql("");
    let name = scene.name.clone();
    scene.pg("CREATE TABLE {name} AS SELECT 1 AS id, now() AS stamp;
              CREATE ROLE {name} LOGIN; GRANT USAGE ON SCHEMA {name} TO {name}; GRANT SELECT ON {name} TO {name}");
    scene.postgres = scene.postgres.replace("postgres@", &format!("{name}@")).replace("root@", &format!("{name}@"));
    assert_eq!(scene.upsert().each("rows"), ["1"]);
    let writer = crate::tables::session(&scene, &format!("BEGIN; INSERT INTO {name} VALUES (2, now())"));
    for _ in 0..2 {
        assert!(scene.upsert().each("outcome").iter().all(|outcome| outcome == "unchanged"));
    }
    RUNTIME.block_on(writer.batch_execute("COMMIT")).unwrap();
    assert_eq!(scene.upsert().each("rows"), ["2"]);

    mysql(&format!(
        "CREATE TABLE {name} (id INT, stamp TIMESTAMP); CREATE USER {name}@'127.0.0.1'; GRANT SELECT ON {name} TO {name}@'127.0.0.1'"
    ));
    scene.job = job("my", "");
    scene.upsert().fails(2, &["PROCESS", "`overlap`"]);
    scene.job = job("my", "overlap = '1h'");
    scene.upsert().ends(&[]);
}
