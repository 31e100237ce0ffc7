//! Loads that go wrong outside segmill, against real services behind a proxy.

use serde_json::{Value, json};

use crate::support::proxy::{Fault, Proxy, Seen, once};
use crate::support::{ENGINES, FIRST_PRICES, HOUR, PRICES_JOB, Ran, Scene, druid, s3_keys, url};

const SUBMIT: &str = "POST /druid/indexer/v1/task";

fn rewrite(seen: &Seen, edit: impl FnOnce(&mut Value)) -> Fault {
    let mut body = serde_json::from_slice(&seen.body).unwrap();
    edit(&mut body);
    Fault::Rewrite(body.to_string())
}

/// Makes the indexer change every price, as a faulty reader would.
fn spoil_prices(seen: &Seen) -> Fault {
    let transform = json!({"transforms": [{"type": "expression", "name": "price_e2", "expression": "price_e2 + 1"}]});
    rewrite(seen, |task| task["spec"]["dataSchema"]["transformSpec"] = transform)
}

/// Enough rows, in enough files, for subtasks and for multipart uploads.
fn large(scene: &Scene, rows: u32) {
    scene.sqlite(&format!(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
         INSERT INTO prices SELECT '2026-03-01 10:00', 'sku ' || i, 1 FROM n"
    ));
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_folder_that_druid_cannot_see_changes_nothing() {
    let mut scene = Scene::prices("indexer");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    // This path is the store for segmill, and somewhere else for every other process.
    scene.store = "url = '/proc/self/cwd/store'".to_owned();
    scene.sqlite("UPDATE prices SET price = 9");
    let ran =
        Ran::from(scene.command("ingest", &["--interval", HOUR]).current_dir(scene.folder.path()).output().unwrap());
    ran.fails(2, &["found no rows in /proc/self/cwd/store", "must be able to read the store"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_bucket_that_druid_cannot_read_shows_the_subtasks_reason() {
    let mut scene = Scene::new(PRICES_JOB).on_s3(&url(18333));
    large(&scene, 500_000);
    let lose_bucket = |seen: &Seen| Fault::Rewrite(seen.text().replace("\"stage\"", "\"elsewhere\""));
    let proxy = Proxy::before_druid(&mut scene, once(SUBMIT, lose_bucket));
    scene.ingest(HOUR, &["--memory", "64MiB"]).fails(4, &["failed", "AmazonS3Exception"]);
    proxy.remove_from(&mut scene);

    let misread = |seen: &Seen| {
        Fault::Rewrite(seen.text().replace(r#"{"type":"string","name":"sku""#, r#"{"type":"long","name":"sku""#))
    };
    let _proxy = Proxy::before_druid(&mut scene, once(SUBMIT, misread));
    scene.ingest(HOUR, &["--memory", "64MiB"]).fails(3, &["single_phase_sub_task", "Could not convert value [sku "]);
    assert_eq!(druid::segments(&scene.name).len(), 0);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_mismatch_brings_the_previous_version_back() {
    let mut scene = Scene::prices("indexer");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.sqlite("UPDATE prices SET price = 9");
    let _proxy = Proxy::before_druid(&mut scene, once(SUBMIT, spoil_prices));
    scene
        .ingest(HOUR, &[])
        .fails(3, &["sum of `price_e2` is 3604 in Druid and 3600 staged", "Version 1 is served again"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
    assert_eq!(scene.states(), ["failed"]);
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["loaded"]).each("version"), ["2"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_mismatch_with_no_previous_version_is_withdrawn() {
    let mut scene = Scene::prices("indexer");
    druid::load_foreign(&scene.name, "hour", "2026-03-01T10:00Z,foreign,1");
    let _proxy = Proxy::before_druid(&mut scene, once(SUBMIT, spoil_prices));
    scene.ingest(HOUR, &[]).fails(3, &["failed verification", "withdrawn"]);
    assert_eq!(scene.served_prices(), "foreign=1");
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_direct_engine_publishes_an_older_version_from_its_files() {
    for format in ["parquet", "json"] {
        let mut scene = Scene::prices("direct");
        scene.job = format!("format = '{format}'\n{}", scene.job);
        scene.ingest(HOUR, &["--engine", "indexer"]).ends(&["loaded"]);
        scene.sqlite(
            "UPDATE prices SET price = 9 WHERE sku = 'tea'; INSERT INTO prices VALUES ('2026-03-01 11:00', 'next', 1)",
        );
        // Each hour is given the other's file.
        let swap = |seen: &Seen| {
            rewrite(seen, |body| {
                let [first, second] = &mut body["action"]["segments"].as_array_mut().unwrap()[..] else { panic!() };
                std::mem::swap(&mut first["loadSpec"], &mut second["loadSpec"]);
            })
        };
        let _proxy = Proxy::before_druid(&mut scene, once("segmentTransactionalInsert", swap));
        scene.ingest("2026-03-01T10/PT2H", &[]).fails(3, &["Version 1 is served again", "withdrawn"]);
        assert_eq!(scene.served_prices(), FIRST_PRICES);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_lost_reply_submits_no_second_task() {
    let mut scene = Scene::prices("indexer");
    let _proxy = Proxy::before_druid(&mut scene, once(SUBMIT, |_| Fault::LoseReply));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(druid::tasks(&scene.name).len(), 1);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_unverified_load_is_never_taken_for_unchanged() {
    for engine in ENGINES {
        let mut scene = Scene::prices(engine);
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        scene.sqlite("UPDATE prices SET sku = 'chai' WHERE sku = 'tea'");
        let mut submitted = false;
        let proxy = Proxy::before_druid(&mut scene, move |seen| {
            submitted |= seen.has(SUBMIT);
            if submitted && seen.has("segmentMetadata") { Fault::Refuse(503) } else { Fault::None }
        });
        scene.ingest(HOUR, &[]).fails(4, &["503"]);
        druid::await_newest(&scene.name);
        assert_eq!(scene.served_prices(), FIRST_PRICES.replace("tea", "chai"), "an unknown outcome undoes nothing");

        proxy.remove_from(&mut scene);
        scene.sqlite("UPDATE prices SET sku = 'tea' WHERE sku = 'chai'");
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        assert_eq!(scene.served_prices(), FIRST_PRICES);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_chunk_behind_a_drop_rule_is_refused() {
    let scene = Scene::prices("indexer");
    let rules = json!([{"type": "dropByInterval", "interval": "2026-01-01/2026-03-01T11"}]);
    druid::call(&format!("/druid/coordinator/v1/rules/{}", scene.name), Some(&rules));
    scene.ingest(HOUR, &[]).fails(3, &["dropByInterval", "Widen"]);
    scene.ingest("2026-03-01T11", &[]).ends(&["empty"]);
    assert_eq!(druid::tasks(&scene.name).len(), 0);
}

#[test]
#[ignore = "needs scripts/stack"]
fn uploads_have_equal_parts_and_survive_lost_replies() {
    let mut lost = [("partNumber=2", false), ("<CompleteMultipartUpload", false), ("/ledger/0", false)];
    let proxy = Proxy::before(18333, move |seen| {
        match lost.iter_mut().find(|(text, done)| !done && seen.has(text) && !seen.line.starts_with("GET")) {
            Some((_, done)) => (*done = true, Fault::LoseReply).1,
            None => Fault::None,
        }
    });
    let scene = Scene::new(&format!("format = 'json'\n{PRICES_JOB}")).on_s3(&proxy.url);
    large(&scene, 350_000);
    assert_eq!(scene.ingest(HOUR, &[]).ends(&["loaded"]).each("rows"), ["350000"]);
    let size = |part: u32| proxy.seen(&format!("partNumber={part}")).first().map(|seen| seen.body.len());
    assert_eq!([size(1), size(2), size(4)], [Some(8 << 20), Some(8 << 20), None]);
    assert_eq!(
        s3_keys("stage", &format!("tests/{}/ledger/", scene.name)).len(),
        4,
        "one record each for the columns, the plan, the task and the outcome"
    );
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_failed_upload_is_aborted() {
    let proxy =
        Proxy::before(18333, |seen| if seen.line.contains("partNumber=2") { Fault::Refuse(500) } else { Fault::None });
    let scene = Scene::new(&format!("format = 'json'\n{PRICES_JOB}")).on_s3(&proxy.url);
    large(&scene, 350_000);
    scene.ingest(HOUR, &[]).fails(4, &["cannot write s3://stage/tests/", "500"]);
    assert_eq!(s3_keys("stage", &format!("tests/{}/data/", scene.name)), [""; 0]);
    assert_eq!(druid::tasks(&scene.name).len(), 0);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_task_whose_subtasks_get_no_slot_is_stopped() {
    let (mut scene, mut parent) = (Scene::prices("indexer"), json!(null));
    let state = |runner| json!({"statusCode": "RUNNING", "runnerStatusCode": runner});
    let proxy = Proxy::before_druid(&mut scene, move |seen| match &seen.line {
        line if line == "POST /druid/indexer/v1/task" => {
            parent = serde_json::from_slice::<serde_json::Value>(&seen.body).unwrap()["id"].take();
            Fault::Answer(json!({}))
        }
        line if line.ends_with("/status") => Fault::Answer(json!({"status": state("RUNNING")})),
        line if line.contains("/tasks?") => Fault::Answer(
            json!([{"id": "sub", "groupId": parent, "statusCode": "RUNNING", "runnerStatusCode": "PENDING"}]),
        ),
        _ => Fault::None,
    });
    scene.druid += "lock_timeout = '1s'";
    scene.ingest(HOUR, &[]).fails(5, &["got no slot", "two slots"]);
    assert_eq!(proxy.seen("/shutdown").len(), 1);
}

#[test]
#[ignore = "needs scripts/stack"]
fn answers_that_lack_rows_neither_undo_a_load_nor_pass_for_an_empty_chunk() {
    let (mut scene, mut lagging) = (Scene::prices("direct"), 0..4);
    let lag = move |seen: &Seen| {
        if seen.has("longSum") && lagging.next().is_some() { Fault::Answer(json!([])) } else { Fault::None }
    };
    let proxy = Proxy::before_druid(&mut scene, lag);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    proxy.remove_from(&mut scene);

    scene.store = "url = 'another'".to_owned();
    scene.sqlite("DELETE FROM prices");
    let _proxy =
        Proxy::before_druid(
            &mut scene,
            |seen| if seen.has("timeseries") { Fault::Answer(json!([])) } else { Fault::None },
        );
    scene.ingest(HOUR, &[]).fails(4, &["cannot be counted"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
}
