//! Keys, upserts, repairs and adoption, against real services.

use serde_json::json;

use crate::support::proxy::{Fault, Proxy, Seen, once};
use crate::support::{ENGINES, HOUR, PRICES_JOB, RUNTIME, Scene, druid, files_under, postgres, postgres_url, s3, url};

const COLUMNS: &str = "[columns]\nid = 'long'\nat = 'timestamp'\nprice = 'long'\nv = 'long'";
const FIELDS: [&str; 2] = ["id", "price"];

fn upsert(engine: &str, source: &str) -> Scene {
    Scene::new(&format!(
        "datasource = '{{name}}'\ntime = 'at'\nmode = 'upsert'\nengine = '{engine}'\nkey = 'id'\nlatest_by = 'v'\n[source]\n{source}\n{COLUMNS}"
    ))
}

fn feed(engine: &str) -> Scene {
    upsert(engine, "files = 'in'\nlayout = 'dms'")
}

/// Hours are written as `@09`.
fn at(rows: &str) -> String {
    rows.replace('@', "2026-03-01T")
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_newest_forecast_for_a_date_wins() {
    let scene = Scene::sample("forecast");
    scene.upsert().ends(&["loaded"; 10]);
    let rows = druid::scan(&scene.name, &["__time", "fetched_on"]);
    let day = |value: &serde_json::Value| (value.as_i64().unwrap() - rows[0][0].as_i64().unwrap()) / 86_400_000;
    assert_eq!(rows.len(), 2 * 10);
    assert!(rows.iter().all(|row| day(&row[1]) == day(&row[0]).min(2)));
    scene.upsert().ends(&[]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_sample_feed_ends_without_key_101() {
    let scene = Scene::sample("people");
    scene.upsert().each("outcome");
    let rows = json!(druid::scan(&scene.name, &["id", "city", "dms_seq_id"]));
    assert_eq!(rows, json!([[100, "Abuja, FCT", null], [103, "Sendai", null], [102, "Malmö", null]]));
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_key_is_unique_within_each_replaced_chunk_and_ties_are_broken_the_same_way_every_time() {
    let scene = Scene::new(&format!("key = 'sku'\nlatest_by = 'at'\n{PRICES_JOB}"));
    scene.sqlite(&at("INSERT INTO prices VALUES ('@10:00:00.000002', 'a', 2), ('@10:00:00.000001', 'a', 1), ('@11:00', 'a', 3),
                      ('@11:10', NULL, 4), ('@11:20', NULL, 5), ('@11:30', '', 6), ('@11:40', 'tie', 7), ('@11:40', 'tie', 8)"));
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["loaded"; 2]);
    assert!(scene.served_prices().starts_with("a=200 a=300 null=500 =600 tie="));
    scene.sqlite("CREATE TABLE turned AS SELECT * FROM prices ORDER BY rowid DESC; DROP TABLE prices; ALTER TABLE turned RENAME TO prices");
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["unchanged"; 2]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_feed_moves_deletes_and_ignores_what_is_older() {
    for engine in ENGINES {
        let scene = feed(engine);
        scene.write(
            "in/20260301-1.csv",
            at("I,7,@09,10,5\nU,7,@09,11,5\nU,7,@09,12,5\nI,8,@10,1,5\nD,8,@10,1,5\nD,9,,,5\nI,9,@10,2,5"),
        );
        scene.upsert().ends(&["loaded"; 2]);
        // The full load comes last and has the greatest stamps, and still ranks lowest.
        scene.write("in/LOAD00000001.csv", at("6,@10,3,99\n7,@10,3,99\n8,@10,3,99"));
        scene.upsert().ends(&["unchanged", "loaded"]);
        assert_eq!(scene.served(&FIELDS), ["09h 7 12", "10h 6 3", "10h 9 2"]);

        let tasks = druid::tasks(&scene.name).len();
        scene.write("in/20260301-2.csv", at("U,7,@09,4,4\nU,8,@10,4,4"));
        scene.upsert().ends(&["unchanged"; 2]);
        assert_eq!(druid::tasks(&scene.name).len(), tasks);

        scene.write("in/20260301-3.csv", at("U,7,@11,13,6\nD,6,,,\nU,70,@11,1,6"));
        let ran = scene.upsert().ends(&["cleared", "loaded", "loaded"]);
        assert!(ran.stderr.contains("1 updates were of unknown keys"), "{}", ran.stderr);
        assert_eq!(scene.served(&FIELDS), ["10h 9 2", "11h 7 13", "11h 70 1"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_bad_file_applies_nothing_and_a_new_baseline_is_refused() {
    let scene = feed("direct");
    scene.write("in/LOAD00000001.csv", at("1,@10,1,1"));
    scene.upsert().ends(&["loaded"]);
    scene.write("in/1.csv", at("U,1,@10,2,2"));
    scene.write("in/2.csv", at("I,2,@10,3,3\nX,3,@10,3,3"));
    let stored = files_under(&scene.path("store")).len();
    scene.upsert().fails(3, &["line 2 of", "2.csv", "column `Op`", "Nothing was published"]);
    assert_eq!((scene.served(&FIELDS), files_under(&scene.path("store")).len()), (vec!["10h 1 1".to_owned()], stored));

    scene.write("in/2.csv", at("I,2,@10,3,3"));
    scene.write("in/LOAD00000001.csv", at("1,@10,1,1"));
    scene.upsert().ends(&["loaded"]);
    assert_eq!(scene.served(&FIELDS), ["10h 1 2", "10h 2 3"]);
    scene.write("in/LOAD00000001.csv", at("1,@10,9,1"));
    scene.upsert().fails(3, &["LOAD00000001.csv was rewritten", "new datasource"]);
    std::fs::remove_dir_all(scene.path("in")).unwrap();
    scene.upsert().fails(3, &["truncated"]);
    scene.write("in/3.csv", at("I,9,@10,1,1"));
    scene.upsert().fails(3, &["truncated"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_mismatch_in_one_chunk_undoes_the_whole_upsert_and_the_next_run_applies_it() {
    let mut scene = feed("indexer");
    scene.write("in/1.csv", at("I,1,@09,1,1\nI,2,@09,2,1"));
    scene.upsert().ends(&["loaded"]);
    scene.write("in/2.csv", at("U,1,@10,5,2"));
    let spoil = |seen: &Seen| {
        let transform = r#""transformSpec":{"transforms":[{"type":"expression","name":"price","expression":"if(price == 5, 6, price)"}]},"#;
        Fault::Rewrite(seen.text().replace(r#""metricsSpec""#, &format!("{transform}\"metricsSpec\"")))
    };
    let _proxy = Proxy::before_druid(&mut scene, once("POST /druid/indexer/v1/task", spoil));
    scene.upsert().fails(3, &["failed verification", "undone with the rest"]);
    assert_eq!(scene.served(&FIELDS), ["09h 1 1", "09h 2 2"]);
    scene.upsert().ends(&["loaded"; 2]);
    assert_eq!(scene.served(&FIELDS), ["09h 2 2", "10h 1 5"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn what_an_unverified_upsert_published_is_finished_even_if_its_file_is_gone() {
    let mut scene = feed("direct");
    scene.write("in/1.csv", at("I,1,@09,1,1"));
    scene.upsert().ends(&["loaded"]);
    scene.write("in/2.csv", at("U,1,@10,5,2"));
    let mut is_published = false;
    let proxy = Proxy::before_druid(&mut scene, move |seen| {
        is_published |= seen.has("segmentTransactionalInsert");
        if is_published && seen.has("segmentMetadata") { Fault::Refuse(503) } else { Fault::None }
    });
    scene.upsert().fails(4, &["503"]);
    proxy.remove_from(&mut scene);
    std::fs::remove_file(scene.path("in/2.csv")).unwrap();
    scene.upsert().ends(&[]);
    assert_eq!(scene.served(&FIELDS), ["10h 1 5"]);
    assert_eq!(scene.states(), ["cleared", "loaded"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_watermark_waits_for_an_open_transaction_and_ignores_the_future() {
    let scene = upsert("direct", "database = 'pg'\ntable = '{name}'\nchanged_at = 'stamp'\noverlap = '0s'");
    let sql = |text: &str| at(text).replace("NAME", &scene.name);
    postgres(&sql("CREATE TABLE NAME (id int, at timestamp, price int, v int, stamp timestamptz DEFAULT now());
                   INSERT INTO NAME VALUES (1, '@08:00', 1, 1, '2020-01-01'), (2, '@09:00', 2, 1, '2999-01-01')"));
    let (slow, connection) = RUNTIME.block_on(tokio_postgres::connect(&postgres_url(), tokio_postgres::NoTls)).unwrap();
    RUNTIME.spawn(connection);
    RUNTIME.block_on(slow.batch_execute(&sql("BEGIN; INSERT INTO NAME VALUES (3, '@10:00', 3, 1)"))).unwrap();
    scene.upsert().ends(&["loaded"; 2]);

    RUNTIME.block_on(slow.batch_execute("COMMIT")).unwrap();
    // The row of 08:00 is behind the watermark, and so is not read again.
    scene.upsert().ends(&["unchanged", "loaded"]);
    assert_eq!(scene.served(&FIELDS), ["08h 1 1", "09h 2 2", "10h 3 3"]);
    postgres(&sql("INSERT INTO NAME VALUES (4, '@10:00', 4, 1, NULL)"));
    scene.upsert().fails(3, &["column `stamp`", "id = 4"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_repair_takes_the_databases_rows_and_keeps_keys_unique() {
    for database in ["pg", "lite"] {
        let scene = upsert("direct", &format!("database = '{database}'\ntable = '{{name}}'"));
        let sql = |text: &str| match at(text).replace("NAME", &scene.name) {
            text if database == "pg" => drop(postgres(&text)),
            text => scene.sqlite(&text),
        };
        sql("CREATE TABLE NAME (id int, at timestamp, price int, v int);
             INSERT INTO NAME VALUES (1, '@10:00', 1, 5), (2, '@10:00', 2, 5), (3, '@10:00', 3, 5), (4, '@09:00', 4, 5), (NULL, '@10:00', 5, 5),
                                     (6, '@10:00', 6, 5), (7, '@08:00', 7, 5)");
        scene.upsert().ends(&["loaded"; 3]);
        // All with older versions: a new price, a move out, a hard delete, a move in, and a change outside the repair.
        sql("UPDATE NAME SET v = 1; UPDATE NAME SET price = 9 WHERE id IN (1, 7); UPDATE NAME SET at = '@11:00' WHERE id = 2 OR id IS NULL;
             DELETE FROM NAME WHERE id = 3; UPDATE NAME SET at = '@10:00' WHERE id = 4");
        scene.ingest(HOUR, &[]).ends(&["cleared", "loaded", "loaded"]);
        assert_eq!(scene.served(&FIELDS), ["08h 7 7", "10h 1 9", "10h 4 4", "10h 6 6", "11h 2 2", "11h null 5"]);

        sql("INSERT INTO NAME VALUES (3, '@10:00', 3, 4)");
        scene.upsert().ends(&["unchanged"; 3]);
        sql("DELETE FROM NAME WHERE id <> 6");
        scene.ingest(HOUR, &[]).fails(3, &["from 3 rows to 1", "--allow-shrink"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn rows_of_another_loader_must_be_adopted_first() {
    let columns = "[columns]\nat = 'timestamp'\nsku = 'string'\nprice = 'decimal(8,2)'";
    let job = format!(
        "datasource = '{{name}}'\ntime = 'at'\nmode = 'upsert'\nkey = 'sku'\n[source]\nfiles = 'in/*.csv'\n{columns}"
    );
    let mut scene = Scene::new(&job);
    druid::load_foreign(&scene.name, "day", &at("@09:00Z,tea,450\n@09:30Z,rice,\n@12:00Z,tea,1"));
    scene.write("in/a.csv", at("at,sku,price\n@10,tea,5"));
    scene.upsert().fails(3, &["did not load", "segmill adopt"]);
    scene.run("adopt", &[]).fails(3, &["two rows have the key sku = \"tea\""]);

    druid::load_foreign(&scene.name, "day", &at("@09:00Z,tea,450\n@09:30Z,rice,\n@12:00Z,milk,109"));
    scene.job = job.replace("decimal(8,2)", "double");
    scene.run("adopt", &[]).fails(2, &["`price_e2`", "would lose it"]);
    scene.job = job.clone();
    let lose_a_row = |seen: &Seen| Fault::Rewrite(seen.text().replace("\"batchSize\"", "\"limit\":1,\"batchSize\""));
    let proxy = Proxy::before_druid(&mut scene, once("batchSize", lose_a_row));
    scene.run("adopt", &[]).fails(3, &["incomplete", "Nothing was published"]);
    proxy.remove_from(&mut scene);

    assert_eq!(scene.run("adopt", &[]).ends(&["adopted"; 2]).each("rows"), ["2", "1"]);
    scene.upsert().ends(&["loaded"; 2]);
    assert_eq!(scene.served_prices(), "rice=null tea=500 milk=109");

    // A lost key index comes back from the staged files.
    let is_root = |path: &std::path::PathBuf| std::fs::read(path).unwrap().windows(5).any(|bytes| bytes == b"a.csv");
    let index = files_under(&scene.path(&format!("store/{}/index", scene.name)));
    index.iter().filter(|path| !is_root(path)).for_each(|path| std::fs::remove_file(path).unwrap());
    scene.write("in/b.csv", at("at,sku,price\n@10:30,milk,1"));
    scene.upsert().fails(3, &["gone or damaged", "segmill adopt"]);
    scene.run("adopt", &[]).ends(&[]);
    scene.upsert().ends(&["loaded", "cleared"]);
    assert_eq!(scene.served_prices(), "rice=null tea=500 milk=100");

    druid::load_foreign(&scene.name, "hour", &at("@09:30Z,foreign,1"));
    scene.write("in/c.csv", at("at,sku,price\n@09:40,salt,2"));
    scene.upsert().fails(3, &["something else has loaded", "ingest --interval"]);
    scene.ingest("2026-03-01T09", &[]).ends(&["loaded"]);
    scene.upsert().ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "rice=null salt=200 tea=500 milk=100");

    scene.job = job.replace("key = 'sku'", "key = ['sku', 'at']");
    scene.upsert().fails(2, &["was built with key [sku string]", "new datasource"]);
    scene.job = job.replace("(8,2)", "(8,3)");
    scene.write("in/d.csv", at("at,sku,price\n@10:30,milk,2"));
    scene.upsert().fails(2, &["`price`", "--allow-schema-change"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn files_on_s3_are_read_once_and_requests_do_not_grow_with_history() {
    let requests = |hours: i64| {
        let proxy = Proxy::before(18333, |_| Fault::None);
        let scene = upsert("direct", "files = 's3://stage/landing/{name}/*.csv'").on_s3(&proxy.url);
        let put = |name: &str, ids: std::ops::Range<i64>, version: u8| {
            let time = |id: i64| segmill::interval::iso(crate::support::HOUR_MILLIS + id.div_euclid(100) * 3_600_000);
            scene.write(
                name,
                ids.fold("id,at,price,v\n".to_owned(), |csv, id| csv + &format!("{id},{},1,{version}\n", time(id))),
            );
            s3(&format!("stage/landing/{}/{name}", scene.name), &["-T", scene.path(name).to_str().unwrap()]);
        };
        put("history.csv", -100 * hours..50, 1);
        assert_eq!(scene.upsert().each("outcome").len() as i64, hours + 1);
        put("new.csv", 40..60, 2);
        let before = proxy.seen("").len();
        assert_eq!(scene.upsert().ends(&["loaded"]).each("rows"), ["60"]);
        assert_eq!(proxy.seen("/history.csv").len(), 1);
        proxy.seen("").len() - before
    };
    assert_eq!(requests(3), requests(30));
    let nothing = Scene::new(
        &PRICES_JOB.replace("database = \"lite\"\ntable = \"prices\"", "files = 's3://stage/nowhere/*.csv'"),
    )
    .on_s3(&url(18333));
    nothing.ingest(HOUR, &[]).fails(2, &["no file matches `s3://stage/nowhere/*.csv`"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_log_of_changes_stamped_by_day_loses_and_revives_nothing() {
    for database in ["pg", "lite"] {
        let scene = upsert(
            "direct",
            &format!("database = '{database}'\ntable = '{{name}}'\nop = 'op'\nchanged_at = 'day'\noverlap = '0s'"),
        );
        let sql = |text: &str| match at(text)
            .replace("NAME", &scene.name)
            .replace("TODAY", &format!("'{}'", chrono::Utc::now().date_naive()))
        {
            text if database == "pg" => drop(postgres(&text)),
            text => scene.sqlite(&text),
        };
        sql("CREATE TABLE NAME (op text, id int, at timestamp, price int, v int, day date);
             INSERT INTO NAME VALUES ('I', 1, '@10:00', 1, 1, TODAY), ('D', 1, NULL, NULL, 2, TODAY), ('I', 2, '@10:00', 2, 1, TODAY)");
        scene.upsert().ends(&["loaded"]);
        scene.ingest(HOUR, &[]).ends(&["unchanged"]);
        sql("INSERT INTO NAME VALUES ('I', 3, '@10:00', 3, 1, TODAY)");
        scene.upsert().ends(&["loaded"]);
        assert_eq!(scene.served(&FIELDS), ["10h 2 2", "10h 3 3"]);
        sql("INSERT INTO NAME VALUES ('D', 3, NULL, NULL, NULL, TODAY)");
        scene.upsert().fails(3, &["id = 3", "in no known order"]);
    }
}
