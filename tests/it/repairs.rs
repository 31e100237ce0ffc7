//! `history`, `rollback`, `verify`, `diff`, `delete` and `gc`.

use serde_json::json;

use crate::support::proxy::{Proxy, stall};
use crate::support::{
    ENGINES, FIRST_PRICES, HOUR, PRICES_JOB, Ran, Scene, druid, s3, s3_keys, signal, url, wait_until,
};

const IN_THE_HOUR: [&str; 2] = ["--interval", HOUR];
const MUCH_LATER: [&str; 2] = ["--now", "2100-01-01"];

fn reprice(scene: &Scene, price: u32) -> String {
    scene.sqlite(&format!("UPDATE prices SET price = {price} WHERE sku = 'tea'"));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.served_prices()
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_runbook_repairs_a_bad_hour() {
    let scene = Scene::prices("indexer");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    let bad = reprice(&scene, 999);
    scene.sqlite("UPDATE prices SET price = 5 WHERE sku = 'tea'");
    let mut served = Vec::new();
    for line in include_str!("../../docs/runbook.md").lines().filter(|line| line.starts_with("segmill ")) {
        let words: Vec<&str> = line.split(' ').collect();
        assert_eq!(scene.run(words[1], &words[3..]).code, Some(0), "{line}");
        served.push(scene.served_prices());
    }
    served.dedup();
    assert_eq!(served, [&bad, FIRST_PRICES, "", &FIRST_PRICES.replace("450", "500")]);
    let history = scene.run("history", &IN_THE_HOUR).json["versions"].take();
    let causes: Vec<_> = history.as_array().unwrap().iter().map(|version| version["cause"].as_str().unwrap()).collect();
    assert_eq!(causes, ["load", "delete", "rollback to 1", "load", "load"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn each_rollback_goes_further_back_and_holds_the_chunk() {
    for engine in ENGINES {
        let mut scene = Scene::prices(engine);
        scene.job = format!("mode = 'snapshot'\n{}", scene.job);
        let versions = [1, 2, 3].map(|price| reprice(&scene, price));
        for earlier in [&versions[1], &versions[0]] {
            scene.run("rollback", &IN_THE_HOUR).ends(&["loaded"]);
            assert_eq!(&scene.served_prices(), earlier);
        }
        scene.run("rollback", &IN_THE_HOUR).fails(2, &["no earlier version"]);
        assert!(scene.run("ingest", &[]).ends(&[]).stderr.contains("is held"));
        assert_eq!(scene.states(), ["held"]);

        let is_second = |file: &&std::path::PathBuf| {
            scene.run("history", &IN_THE_HOUR).json["versions"][3]["files"]
                .to_string()
                .contains(file.parent().unwrap().file_name().unwrap().to_str().unwrap())
        };
        std::fs::write(scene.staged_files().iter().find(is_second).unwrap(), "spoilt").unwrap();
        scene.run("rollback", &["--interval", HOUR, "--to", "2"]).fails(3, &["has changed since it was written"]);
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        assert_eq!((scene.served_prices(), scene.states()), (versions[2].clone(), vec!["loaded".to_owned()]));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn another_loaders_rows_come_back() {
    let scene = Scene::prices("direct");
    druid::load_foreign(&scene.name, "hour", "2026-03-01T10:00Z,foreign,1");
    scene.run("verify", &IN_THE_HOUR).fails(3, &["1 of 1 chunks differ"]);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert!(scene.run("rollback", &IN_THE_HOUR).ends(&["returned"]).stderr.contains("brief gap"));
    assert_eq!((scene.served_prices().as_str(), scene.states()), ("foreign=1", vec!["held".to_owned()]));

    assert_eq!(scene.ingest(HOUR, &[]).each("version"), ["2"]);
    let kill = json!({"type": "kill", "dataSource": scene.name, "interval": "2026-03-01/2026-03-02"});
    assert_eq!(druid::outcome(&druid::submit(&kill)), "SUCCESS");
    scene.run("rollback", &IN_THE_HOUR).fails(3, &["are gone"]);
    wait_until("our rows are served", || scene.served_prices() == FIRST_PRICES);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_rolls_back_whole_runs_with_all_that_it_remembers() {
    let job = PRICES_JOB.replace("database = \"lite\"\ntable = \"prices\"", "files = 'in/'\nop = 'op'");
    let scene = Scene::new(&format!("mode = 'upsert'\nkey = 'sku'\nlatest_by = 'price'\nengine = 'direct'\n{job}"));
    let apply = |name: &str, rows: &str| {
        scene.write(&format!("in/{name}.csv"), format!("op,at,sku,price\n{rows}"));
        scene.upsert().each("outcome");
        scene.served(&["sku", "price_e2"])
    };
    let first = apply("1", "I,2026-03-01 10:00,tea,1\nI,2026-03-01 10:00,oil,1\n");
    let second = apply("2", "U,2026-03-01 11:00,tea,2\n");
    apply("3", "D,,oil,9\nU,2026-03-01 12:00,tea,3\n");
    scene.run("gc", &[]);
    scene.run("rollback", &IN_THE_HOUR).fails(2, &["whole runs"]);
    for earlier in [second, first] {
        scene.run("rollback", &[]).each("outcome");
        assert_eq!(scene.served(&["sku", "price_e2"]), earlier);
    }
    scene.upsert().fails(2, &["paused", "--force"]);

    // The second file is applied again, and the delete of version 9 is forgotten.
    scene.write("in/3.csv", "op,at,sku,price\nU,2026-03-01 10:00,oil,5\n");
    scene.run("ingest", &["--force"]).each("outcome");
    assert!(scene.run("gc", &MUCH_LATER).json["files"].as_u64() > Some(0));
    scene.run("rollback", &[]).fails(2, &["no such run"]);
    assert_eq!(apply("4", "U,2026-03-01 13:00,tea,4\n"), ["10h \"oil\" 500", "13h \"tea\" 400"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn diff_and_verify_name_what_differs() {
    let mut scene = Scene::prices("direct");
    scene.job = format!("key = 'sku'\n{}", scene.job);
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.sqlite("UPDATE prices SET price = 5 WHERE sku = 'tea'; UPDATE prices SET sku = 'soy' WHERE sku = 'milk'");
    let diff = scene.run("diff", &IN_THE_HOUR);
    assert_eq!(["added", "removed", "changed", "same"].map(|key| diff.each(key).remove(0)), ["1", "1", "1", "2"]);
    assert_eq!(diff.json["sums"], json!([{"column": "price", "before": "7.74", "after": "8.24"}]));
    assert_eq!(diff.json["examples"][2]["after"], "at = 2026-03-01T10:00:00Z, sku = \"tea\", price = 5");
    assert_eq!(scene.run("verify", &[]).each("outcome"), ["agrees"]);
    assert!(
        scene.run("verify", &["--source"]).fails(3, &[]).json.to_string().contains("add 1 rows, remove 1 and change 1")
    );

    druid::load_foreign(&scene.name, "hour", "2026-03-01T10:00Z,foreign,1");
    assert!(scene.run("verify", &[]).fails(3, &[]).json.to_string().contains("Druid has 1 rows and 4 were staged"));
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_delete_can_be_undone_and_a_kill_cannot() {
    let scene = Scene::prices("direct");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    for _ in 0..2 {
        scene.run("delete", &IN_THE_HOUR).ends(&["cleared"]);
    }
    assert!(druid::segments(&scene.name).iter().all(|segment| segment["loadSpec"]["type"] == "tombstone"));
    scene.run("rollback", &IN_THE_HOUR).ends(&["loaded"]);

    scene.run("delete", &["--interval", HOUR, "--kill"]).fails(2, &["destroys 4 rows", "--yes"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
    scene.run("delete", &["--interval", HOUR, "--kill", "--yes"]).ends(&["cleared"]);
    assert!(scene.staged_files().is_empty() && s3_keys("deep", &format!("segments/{}/", scene.name)).is_empty());
    scene.run("rollback", &IN_THE_HOUR).fails(2, &["is not kept"]);

    let scene = Scene::prices("indexer");
    druid::load_foreign(&scene.name, "day", "2026-03-01T10:00Z,a,1\n2026-03-01T11:00Z,b,2");
    scene.run("delete", &["--interval", HOUR, "--kill", "--yes"]).fails(3, &["larger segment"]);
    scene.run("delete", &IN_THE_HOUR).ends(&["cleared"]);
    assert_eq!(scene.served_prices(), "b=2");
    scene.run("rollback", &IN_THE_HOUR).ends(&["returned"]);
    wait_until("the day is whole again", || scene.served_prices() == "a=1 b=2");
    scene.run("delete", &["--interval", "2026-03-01"]).each("outcome");
    scene.run("delete", &["--interval", HOUR, "--kill", "--yes"]).fails(3, &["larger segment"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn gc_takes_what_is_old_or_orphaned_and_nothing_in_use() {
    let mut scene = Scene::prices("direct").on_s3(&url(18333));
    let name = scene.name.clone();
    let counts = || {
        [("stage", format!("tests/{name}/data/")), ("deep", format!("segments/{name}/"))]
            .map(|(bucket, prefix)| s3_keys(bucket, &prefix).len())
    };
    reprice(&scene, 1);
    let current = reprice(&scene, 2);
    s3(&format!("stage/tests/{name}/data/chunk/run/0.parquet?uploads="), &["-X", "POST"]);
    assert_eq!(scene.run("gc", &[]).json, json!({"versions": 0, "files": 0, "bytes": 0, "uploads": 1}));

    scene.sqlite("UPDATE prices SET at = '2026-03-01 11:00'");
    let (decide, has_stalled, _go_on) = stall("segments?full");
    let proxy = Proxy::before_druid(&mut scene, decide);
    let mut run = scene.start("ingest", &["--interval", "2026-03-01T11"]);
    has_stalled.wait();
    scene.druid = scene.druid.replace(&proxy.url, &url(18888));
    wait_until("its files are written", || counts() == [3, 3]);
    assert_eq!(scene.run("gc", &MUCH_LATER).json["versions"], 1);
    assert_eq!(counts(), [2, 3]);

    run.kill().unwrap();
    Ran::of(run);
    scene.run("gc", &MUCH_LATER);
    // The superseded segment is Druid's to kill.
    assert_eq!((counts(), scene.served_prices()), ([1, 2], current));
    scene.run("rollback", &["--interval", HOUR, "--to", "2"]).ends(&["loaded"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_repair_that_is_cut_short_goes_back_once_and_keeps_its_hold() {
    let mut scene = Scene::prices("direct");
    scene.job = format!("mode = 'snapshot'\n{}", scene.job);
    let versions = [1, 2, 3].map(|price| reprice(&scene, price));
    let mut crash = |command: &str, moment| {
        let (decide, has_stalled, _go_on) = stall(moment);
        let proxy = Proxy::before_druid(&mut scene, decide);
        let mut run = scene.start(command, &IN_THE_HOUR);
        has_stalled.wait();
        run.kill().unwrap();
        Ran::of(run);
        proxy.remove_from(&mut scene);
        if command == "rollback" {
            scene.run("rollback", &IN_THE_HOUR).ends(&["loaded"])
        } else {
            scene.run("ingest", &[]).ends(&[])
        };
        assert_eq!(scene.served_prices(), versions[1]);
    };
    crash("rollback", "loadstatus");
    crash("delete", "lockTryAcquire");
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_repair_that_stalls_leaves_a_later_load_alone() {
    for (command, record) in [("delete", "\"commit\""), ("rollback", "\"task\"")] {
        let mut scene = Scene::prices("direct").on_s3(&url(18333));
        scene.store += "\nlease = '2s'";
        druid::load_foreign(&scene.name, "hour", "2026-03-01T10:00Z,foreign,1");
        reprice(&scene, 1);
        // The record is written, and the run is frozen before it hears so.
        let (decide, has_stalled, go_on) = stall(record);
        let proxy = Proxy::before(18333, decide);
        scene.store = scene.store.replace(&url(18333), &proxy.url);
        let frozen = scene.start(command, &IN_THE_HOUR);
        has_stalled.wait();
        signal(frozen.id(), "STOP");
        drop(go_on);
        scene.store = scene.store.replace(&proxy.url, &url(18333));
        scene.sqlite("UPDATE prices SET price = 4.5 WHERE sku = 'tea'");
        wait_until("the lease has run out", || scene.ingest(HOUR, &[]).code == Some(0));
        signal(frozen.id(), "CONT");
        assert_ne!(Ran::of(frozen).code, Some(0));
        assert_eq!(
            (scene.run("verify", &[]).each("rows"), scene.served_prices().as_str()),
            (vec!["4".to_owned()], FIRST_PRICES)
        );
    }
}
