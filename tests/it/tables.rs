//! PostgreSQL as the target. `engines` and `sweep` run on it too.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio_postgres::{Client, NoTls};

use crate::support::proxy::{Fault, once, stall};
use crate::support::{
    FIRST_PRICES, HOUR, PRICES_JOB, RUNTIME, Ran, Scene, TABLE, postgres_url, relay, signal, wait_until,
};

const PLAIN: &str =
    "CREATE TABLE {name} (id serial, at timestamptz, sku varchar(8), price numeric(10,3) CHECK (price < 100))";
/// What only the message that commits has.
const COMMIT: &str = "lock_timeout = 250;";

/// A connection that lasts, in the scene's schema.
pub fn session(scene: &Scene, sql: &str) -> Client {
    let (client, connection) = RUNTIME.block_on(tokio_postgres::connect(&postgres_url(), NoTls)).unwrap();
    RUNTIME.spawn(connection);
    let sql = format!("SET search_path = {{name}}; {sql}").replace("{name}", &scene.name);
    RUNTIME.block_on(client.batch_execute(&sql)).unwrap();
    client
}

fn indexes(scene: &Scene, suffix: &str) -> Vec<String> {
    scene.pg_lines(&format!(
        "SELECT regexp_replace(indexdef, 'CREATE |INDEX .* btree ', '', 'g') FROM pg_indexes WHERE tablename = '{{name}}{suffix}'"
    ))
}

#[test]
#[ignore = "needs scripts/stack"]
fn every_type_arrives_whole_under_its_own_name() {
    let job = r#"datasource = "{name}"
        time = "at"
        source = { database = "pg", table = "source" }
        [columns]
        at = "timestamp"
        'Odd "name' = "string"
        n = "long"
        x = "double"
        ok = "boolean"
        day = "date"
        seen = "timestamp"
        small = "decimal(18,5)"
        whole = "decimal(10,0)"
        huge = "decimal(38,7)"
        near = { type = "decimal(9,4)", as = "double" }"#;
    let scene = Scene::new(job).with_postgres().into_table();
    scene.pg(r#"
        CREATE TABLE source (at timestamptz, "Odd ""name" text, n bigint, x float8, ok boolean, day date, seen timestamptz,
                             small numeric(18,5), whole numeric(10,0), huge numeric(38,7), near numeric(9,4));
        SELECT setseed(0.5);
        INSERT INTO source SELECT timestamptz '2026-03-01 10:00' + i * interval '1000003 microseconds', 'é\''' || i,
            (random() - 0.5) * 1.8e19, random() * 10 ^ (i % 600 - 300), i % 3 = 0, date '0001-01-01' + i * 1217,
            timestamptz '0001-01-01' + i * interval '1217 days 999 microseconds', (random() - 0.5) * 10 ^ (i % 19 - 5),
            (random() - 0.5) * 10 ^ (i % 11), (random()::numeric - 0.5) * 10::numeric ^ (i % 39 - 7), random() * 9e3
        FROM generate_series(0, 3000) AS i;
        INSERT INTO source (at) VALUES ('2026-03-01 10:59:59.999999');
        INSERT INTO source (at, "Odd ""name", n, small, huge)
        VALUES ('2026-03-01 10:00', '', -9223372036854775808, 0, -9999999999999999999999999999999.9999999)"#);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.pg_lines("TABLE {name}"), scene.pg_lines("TABLE source"));
    let types = |table| {
        scene.pg_lines(&format!(
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = '{table}'::regclass"
        ))
    };
    assert_eq!(types("{name}"), types("source"));
    scene.run("verify", &["--source"]).ends(&["agrees"]);

    scene.pg("UPDATE {name} SET seen = seen + interval '1 microsecond' WHERE at = '2026-03-01 10:00'");
    let verified = scene.run("verify", &[]).fails(3, &[]);
    assert!(verified.json.to_string().contains("the sum of `seen`"), "{verified:?}");
}

#[test]
#[ignore = "needs scripts/stack"]
fn what_belongs_to_the_table_survives_a_swap_and_an_unchanged_chunk_is_not_touched() {
    let mut scene = Scene::prices(TABLE);
    scene.job = format!("key = 'sku'\n{}indexes = ['price', ['sku', 'at']]", scene.job);
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 11:00', 'oil', 9)");
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["loaded"; 2]);
    scene.pg("CREATE VIEW dear AS SELECT sku FROM {name} WHERE price > 4; GRANT SELECT ON {name} TO pg_monitor;
              COMMENT ON TABLE {name} IS 'Prices'; CREATE INDEX \"my USING\" ON {name} (lower(sku)) WHERE price > 1;
              ALTER TABLE {name} ADD UNIQUE (at, price), ADD CONSTRAINT sane CHECK (price < 100)");
    let files = || scene.pg_lines("SELECT relname, relfilenode FROM pg_class WHERE relname ~ '^{name}_[0-9t]*$'");
    let before = files();

    scene.sqlite("UPDATE prices SET price = 100 WHERE sku = 'oil'; UPDATE prices SET price = 5 WHERE sku = 'rice'");
    scene.ingest("2026-03-01T10/PT2H", &[]).fails(3, &["violates check constraint \"sane\"", "oil"]);
    assert_eq!((files(), scene.shadows()), (before.clone(), vec![]));

    scene.sqlite("UPDATE prices SET price = 9 WHERE sku = 'oil'");
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["loaded", "unchanged"]);
    assert!(files()[0] != before[0] && files()[1] == before[1]);
    assert_eq!(scene.pg_lines("TABLE dear"), ["oil", "rice", "tea"]);
    assert_eq!(
        scene.pg_lines(
            "SELECT obj_description('{name}'::regclass), has_table_privilege('pg_monitor', '{name}', 'SELECT')"
        ),
        ["Prices|t"]
    );
    let own =
        ["(lower(sku)) WHERE (price > (1)::numeric)", "(price)", "(sku, at)", "UNIQUE (at, price)", "UNIQUE (sku)"];
    assert_eq!(indexes(&scene, "_20260301t1000"), own);
    assert_eq!(scene.pg_lines("SELECT reltuples FROM pg_class WHERE relname = '{name}_20260301t1000'"), ["4"]);

    scene.job = scene.job.replace("[target]", "note = 'string'\n[target]");
    scene.sqlite("ALTER TABLE prices ADD note DEFAULT 'new'");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.pg_lines("SELECT note, count(*) FROM {name} GROUP BY 1"), ["new|4", "null|1"]);
    scene.run("verify", &[]).ends(&["agrees"; 2]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_table_that_does_not_fit_or_a_row_that_it_refuses_changes_nothing() {
    let scene = Scene::prices(TABLE);
    for (columns, saying) in [
        ("at timestamptz, sku text, price numeric(8,1)", "column `price`"),
        ("at timestamptz, sku text, price numeric(5,2)", "column `price`"),
        ("at timestamptz, sku text, price float8", "column `price`"),
        ("at timestamptz(3), sku text, price numeric", "column `at`"),
        ("at timestamptz, sku char(4), price numeric", "column `sku`"),
        ("at timestamptz, sku text, cost numeric", "no column `price`"),
        ("at timestamptz, sku text, price numeric, owner text NOT NULL", "column `owner`"),
        (
            "at timestamptz, sku text UNIQUE, price numeric, kit text REFERENCES {name} (sku) ON DELETE CASCADE",
            "foreign key",
        ),
    ] {
        scene.pg(&format!("DROP TABLE IF EXISTS {{name}}; CREATE TABLE {{name}} ({columns})"));
        scene.ingest(HOUR, &[]).fails(2, &[saying]);
    }

    scene.pg(&format!("DROP TABLE {{name}}; {PLAIN}"));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    let before = scene.pg_lines("SELECT xmin, * FROM {name}");
    for (change, saying) in
        [("price = 100", "violates check constraint"), ("price = 1, sku = 'tea      '", "column `sku` cannot hold")]
    {
        scene.sqlite(&format!("UPDATE prices SET {change} WHERE sku = 'tea'"));
        scene.ingest(HOUR, &[]).fails(3, &[saying]);
    }
    scene.sqlite("UPDATE prices SET sku = 'tea' WHERE price = 1");
    scene.pg("CREATE FUNCTION tamper() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.price = NEW.price + 1; RETURN NEW; END';
              CREATE TRIGGER tamper BEFORE INSERT ON {name} FOR EACH ROW EXECUTE FUNCTION tamper()");
    scene.ingest(HOUR, &[]).fails(3, &["failed verification", "the sum of `price`"]);
    assert_eq!(scene.pg_lines("SELECT xmin, * FROM {name}"), before);

    let own = Scene { job: scene.job.replace("\"lite\"", "'pg'").replace("\"prices\"", "'{name}'"), ..scene };
    own.ingest(HOUR, &[]).fails(2, &["the job's own source"]);
    own.pg("CREATE VIEW cheap AS SELECT at, sku, price FROM {name} WHERE price < 3");
    let own = Scene { job: own.job.replace("table = '{name}'", "query = 'TABLE cheap'"), ..own };
    own.ingest(HOUR, &[]).fails(2, &["the job's own source"]);
    let hooked = "before = 'CREATE TEMP TABLE one AS SELECT'\nquery = 'SELECT * FROM cheap, one'";
    let own = Scene { job: own.job.replace("query = 'TABLE cheap'", hooked), ..own };
    own.ingest(HOUR, &[]).fails(2, &["the job's own source"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn what_a_load_would_destroy_beside_its_own_rows_is_refused() {
    let scene = Scene::prices(TABLE);
    scene.pg("CREATE VIEW {name} AS SELECT 1");
    scene.ingest(HOUR, &[]).fails(2, &["is a view"]);
    scene.pg("DROP VIEW {name}; CREATE TABLE {name} (at timestamptz, sku text, price numeric) PARTITION BY RANGE (at);
              CREATE TABLE rest PARTITION OF {name} (UNIQUE (sku)) DEFAULT; CREATE TABLE kit (sku text REFERENCES rest (sku) ON DELETE CASCADE);
              INSERT INTO {name} VALUES ('2026-03-01 08:00', 'old', 1), ('infinity', 'never', 1)");
    scene.ingest(HOUR, &[]).fails(2, &["`kit`"]);
    scene.pg("DROP TABLE kit");
    scene.run("delete", &["--interval", "2026-03-01T08"]).fails(3, &["no rollback", "--kill"]);

    let scene = Scene { job: format!("mode = 'snapshot'\n{}", scene.job), ..scene };
    assert!(scene.run("ingest", &["--allow-shrink"]).ends(&["cleared", "loaded"]).stderr.contains("no rollback"));
    assert_eq!(scene.pg_lines("SELECT sku FROM {name}"), ["milk", "never", "null", "rice", "tea"]);

    let clustered = Scene::sample("price_list").with_postgres().into_table();
    clustered.pg("CREATE VIEW {name}_joined AS SELECT 1");
    clustered.ingest(HOUR, &[]).fails(2, &["needs that name"]);
    clustered.pg("DROP VIEW {name}_joined; CREATE TABLE {name}_groups_all AS SELECT 'mine'");
    clustered.pg_sample("price_list.sql", &[(":skus", "1"), (":noise", "0")]);
    clustered.ingest(HOUR, &[]).fails(2, &["needs that name"]);
    assert_eq!(clustered.pg_lines("TABLE {name}_groups_all"), ["mine"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_partition_has_the_tables_owner_and_no_grants() {
    let mut scene = Scene::prices(TABLE);
    scene
        .pg("CREATE ROLE {name}; CREATE ROLE {name}_loader LOGIN IN ROLE {name}; GRANT ALL ON SCHEMA {name} TO {name};
              ALTER DEFAULT PRIVILEGES FOR ROLE {name}_loader GRANT SELECT ON TABLES TO PUBLIC, pg_monitor");
    scene.postgres = scene.postgres.replace("//postgres@", &format!("//{}_loader@", scene.name));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.pg("ALTER TABLE {name} OWNER TO {name}");
    scene.ingest(HOUR, &["--force"]).ends(&["loaded"]);
    let access = "SELECT relowner::regrole, has_table_privilege('pg_monitor', oid, 'SELECT') FROM pg_class WHERE relname = '{name}_20260301t1000'";
    assert_eq!(scene.pg_lines(access), [format!("{}|f", scene.name)]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_reader_sees_old_rows_or_new_rows_and_never_an_error() {
    for is_plain in [false, true] {
        let scene = Scene::prices(TABLE);
        scene.pg(if is_plain { PLAIN } else { "" });
        scene.sqlite(
            "DELETE FROM prices; WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000)
                      INSERT INTO prices SELECT '2026-03-01 1' || (i % 3) || ':00', i, 0 FROM n",
        );
        scene.ingest("2026-03-01T10/PT3H", &[]).ends(&["loaded"; 3]);
        let is_over = AtomicBool::new(false);
        let read = |isolation: &str| {
            let client = session(&scene, "");
            let query = format!("SELECT count(*), min(price)::int, max(price)::int FROM {}", scene.name);
            let (query, mut rounds) = (RUNTIME.block_on(client.prepare(&query)).unwrap(), Vec::new());
            while !is_over.load(Ordering::Relaxed) {
                let row = RUNTIME.block_on(async {
                    // The snapshot is older than the lock on the table.
                    client
                        .batch_execute(&format!("BEGIN ISOLATION LEVEL {isolation}; SELECT pg_sleep(0.005)"))
                        .await
                        .unwrap();
                    (client.query_one(&query, &[]).await.unwrap(), client.batch_execute("COMMIT").await.unwrap()).0
                });
                assert_eq!((row.get::<_, i64>(0), row.get::<_, i32>(1)), (3000, row.get(2)), "{isolation}");
                rounds.push(row.get::<_, i32>(1));
            }
            rounds.dedup();
            assert!(rounds.is_sorted() && rounds.len() > 2, "{rounds:?}");
        };
        std::thread::scope(|scope| {
            for isolation in ["READ COMMITTED", "REPEATABLE READ"] {
                scope.spawn(move || read(isolation));
            }
            let loads = scope.spawn(|| {
                for round in 1..15 {
                    scene.sqlite(&format!("UPDATE prices SET price = {round}"));
                    scene.ingest("2026-03-01T10/PT3H", &[]).ends(&["loaded"; 3]);
                }
            });
            let loads = loads.join();
            is_over.store(true, Ordering::Relaxed);
            loads.unwrap();
        });
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_swap_waits_for_a_long_reader_without_shutting_others_out() {
    let mut scene = Scene::prices(TABLE);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    let reader = session(&scene, "BEGIN; TABLE {name}");
    scene.sqlite("UPDATE prices SET price = 5 WHERE sku = 'tea'");
    scene.job += "lock_timeout = '1s'";
    scene.ingest(HOUR, &[]).fails(4, &["kept the table locked", "Nothing was published"]);
    scene.run("delete", &["--interval", HOUR]).fails(4, &["kept the table locked"]);
    // Neither is left for a later run to finish.
    scene.run("verify", &[]).ends(&["agrees"]);
    assert_eq!((scene.served_prices().as_str(), scene.shadows()), (FIRST_PRICES, vec![]));

    scene.job = scene.job.replace("'1s'", "'3m'");
    let run = scene.start("ingest", &["--interval", HOUR]);
    wait_until("it waits", || {
        !scene.pg("SELECT FROM pg_locks WHERE relation = '{name}'::regclass AND NOT granted").is_empty()
    });
    assert_eq!(scene.served_prices(), FIRST_PRICES);
    drop(reader);
    assert_eq!(Ran::of(run).ends(&["loaded"]).each("version"), ["2"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES.replace("450", "500"));
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_run_that_stalls_before_its_commit_never_publishes_and_leaves_no_shadow() {
    for is_plain in [false, true] {
        let mut scene = Scene::prices(TABLE);
        scene.pg(if is_plain { PLAIN } else { "" });
        scene.store += "\nlease = '2s'";
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        let (direct, (hold, stalled, go_on)) = (scene.postgres.clone(), stall(COMMIT));
        relay::before_postgres(&mut scene, hold);
        scene.sqlite("UPDATE prices SET price = 5 WHERE sku = 'tea'");
        let old = scene.start("ingest", &["--interval", HOUR]);
        stalled.wait();
        signal(old.id(), "STOP");
        assert_eq!(scene.shadows().len(), usize::from(!is_plain));

        scene.postgres = direct;
        scene.sqlite("UPDATE prices SET price = 6 WHERE sku = 'tea'");
        wait_until("its lease has run out", || scene.ingest(HOUR, &[]).code == Some(0));
        assert!(scene.shadows().is_empty());
        drop(go_on);
        signal(old.id(), "CONT");
        assert_ne!(Ran::of(old).code, Some(0));
        assert_eq!(scene.served_prices(), FIRST_PRICES.replace("450", "600"));
        scene.run("verify", &["--source"]).ends(&["agrees"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_bad_hour_is_checked_rolled_back_and_deleted_with_hooks_on_the_target() {
    let mut scene = Scene::prices(TABLE);
    scene.job += "after = \"INSERT INTO log VALUES ('after')\"\non_change = \"INSERT INTO log SELECT 'change ' || count(*) FROM {name} WHERE at >= {{start}}\"";
    let checked = scene.run("check", &[]);
    assert!(checked.code == Some(0) && checked.json.to_string().contains("will be created"), "{checked:?}");
    assert!(scene.ingest(HOUR, &["--dry-run"]).json.to_string().contains("PARTITION BY RANGE"));
    scene.ingest(HOUR, &[]).fails(2, &["the `on_change` hook", "The load itself stands"]);
    scene.pg("CREATE TABLE log (line text)");
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);
    scene.ingest(HOUR, &[]).ends(&["unchanged"]);
    assert_eq!(scene.pg_lines("TABLE log"), ["after", "after", "change 4"]);

    // The commit's reply is lost, so only the next run records this version.
    scene.sqlite("UPDATE prices SET price = 0");
    relay::before_postgres(&mut scene, once(COMMIT, |_| Fault::LoseReply));
    scene.ingest(HOUR, &[]).fails(4, &[]);
    assert_eq!(scene.run("rollback", &["--interval", HOUR]).ends(&["loaded"]).each("version"), ["3"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);

    scene.run("delete", &["--interval", HOUR]).ends(&["cleared"]);
    assert_eq!(scene.served_prices(), "");
    scene.run("rollback", &["--interval", HOUR]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
    scene.run("delete", &["--interval", HOUR, "--kill", "--yes"]).ends(&["cleared"]);
    assert_eq!((scene.served_prices().as_str(), scene.staged_files().len()), ("", 0));
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_adopts_a_plain_table_and_does_not_erase_another_writers_change() {
    let job = PRICES_JOB.replace("database = \"lite\"\ntable = \"prices\"", "files = '*.csv'");
    let scene = Scene::new(&format!("mode = 'upsert'\nkey = 'sku'\n{job}")).with_postgres().into_table();
    scene.pg("CREATE TABLE {name} (id serial, at timestamptz, sku text PRIMARY KEY, price numeric);
              INSERT INTO {name} (at, sku, price)
              VALUES ('2026-03-01 08:00:00.000001', 'tea', 1), ('2026-03-01 08:30', 'oil', 2), ('2026-03-01 12:00', 'rice', 3)");
    scene.write("1.csv", "at,sku,price\n2026-03-01 12:30,tea,4.5\n");
    scene.upsert().fails(3, &["adopt"]);
    scene.run("adopt", &[]).fails(2, &["`id`"]);
    scene.pg("ALTER TABLE {name} DROP id");
    scene.run("adopt", &[]).ends(&["adopted"; 2]);
    scene.run("verify", &[]).ends(&["agrees"; 2]);
    scene.upsert().ends(&["loaded"; 2]);
    assert_eq!(scene.served_prices(), "oil=200 rice=300 tea=450");

    scene.pg("UPDATE {name} SET sku = 'basmati' WHERE sku = 'rice'");
    scene.write("2.csv", "at,sku,price\n2026-03-01 12:30,tea,5\n");
    scene.upsert().fails(3, &["something else has loaded"]);
    scene.pg("TRUNCATE {name}");
    scene.upsert().fails(3, &["something else has loaded"]);
    scene.pg("DROP TABLE {name}");
    scene.upsert().fails(3, &["is gone"]);
    scene.ingest("2026-03-01T08/PT5H", &[]).each("outcome");
    scene.upsert().ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "oil=200 rice=300 tea=500");
}

#[test]
#[ignore = "needs scripts/stack"]
fn dates_and_rows_with_no_time_have_chunks_too() {
    let job =
        format!("timezone = 'Asia/Seoul'\ngranularity = 'month'\nmode = 'snapshot'\nkey = ['sku', 'at']\n{PRICES_JOB}");
    let mut scene = Scene::new(&job.replace("\"timestamp\"", "'date'")).with_postgres().into_table();
    scene.sqlite("INSERT INTO prices VALUES ('2026-02-28', 'a', 1), ('2026-03-01', 'b', 2), ('2026-03-31', 'c', 3)");
    scene.upsert().ends(&["loaded"; 2]);
    scene.upsert().ends(&["unchanged"; 2]);
    assert_eq!(
        scene.pg_lines("SELECT string_agg(at::text, ' ' ORDER BY at) FROM {name} GROUP BY tableoid"),
        ["2026-02-28", "2026-03-01 2026-03-31"]
    );
    assert_eq!(indexes(&scene, ""), ["UNIQUE (sku, at)"]);

    scene.job = scene.job.replace("'month'", "'all'").replace("time = \"at\"", "").replace("{name}", "{name}.timeless");
    for (change, outcome) in
        [("", "loaded"), ("", "unchanged"), ("UPDATE prices SET sku = NULL WHERE sku = 'a'", "loaded")]
    {
        scene.sqlite(change);
        scene.upsert().ends(&[outcome]);
    }
    assert_eq!(scene.pg_lines("SELECT sku, price FROM timeless"), ["b|2.00", "c|3.00", "null|1.00"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_view_of_a_clustered_job_gives_back_the_source() {
    let scene = Scene::sample("price_list").with_postgres().into_table();
    scene.pg_sample("price_list.sql", &[(":skus", "10"), (":noise", "0")]);
    let rows = |table| scene.pg_lines(&format!("SELECT listed_at, sku, store_id, channel, list_price FROM {table}"));
    let load = || {
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        assert_eq!(rows("{name}_joined"), rows("price_list"));
    };
    load();
    assert_eq!(scene.pg_lines("SELECT count(*) FROM {name}"), ["240"]);

    // A swap that fails takes its new members with it.
    let members = scene.pg_lines("TABLE {name}_groups");
    scene.pg(
        "CREATE VIEW pinned AS TABLE {name}_20260301t1000; UPDATE price_list SET list_price = 2 WHERE store_id = 9",
    );
    scene.ingest(HOUR, &[]).fails(2, &["depends on"]);
    assert_eq!(scene.pg_lines("DROP VIEW pinned; TABLE {name}_groups"), members);
    let early = session(&scene, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    load();
    let seen = RUNTIME.block_on(early.query_one(&format!("SELECT count(*) FROM {}_joined", scene.name), &[])).unwrap();
    assert_eq!(seen.get::<_, i64>(0), 8000, "an old snapshot has the members of the rows that it sees");
    drop(early);

    scene.pg("DELETE FROM {name}_groups WHERE store_id = 8");
    scene.run("verify", &[]).fails(3, &[]);
    scene.run("rollback", &["--interval", HOUR]).fails(3, &["do not have their members"]);
    load();
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_view_of_a_plain_table_gains_the_jobs_new_columns() {
    let mut scene = Scene::sample("price_list").with_postgres().into_table();
    scene.pg_sample("price_list.sql", &[(":skus", "2"), (":noise", "0")]);
    scene.pg("ALTER TABLE price_list ADD note text DEFAULT 'new';
              CREATE TABLE {name} (listed_at timestamptz, sku text, list_price numeric, note text, group_key text, member_count int)");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.job = scene.job.replace("[cluster]", "note = 'string'\n[cluster]");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.pg_lines("SELECT DISTINCT note FROM {name}_joined"), ["new"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_example_job_loads() {
    let scene = Scene::sample("quotes_table").with_postgres();
    scene.pg_sample("quotes.sql", &[(":rows", "1000")]);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.pg_lines("TABLE {name}"), scene.pg_lines("TABLE quotes"));
}
