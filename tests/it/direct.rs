//! How the direct engine lives with Druid's locks, compaction and deep storage.

use std::process::Stdio;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::support::proxy::{Fault, Proxy, Seen, once};
use crate::support::{FIRST_PRICES, HOUR, Scene, druid, files_under, is_druid27, s3_keys, stack, url, wait_until};

const COMMIT: &str = "segmentTransactionalInsert";
const THE_HOUR: &str = "2026-03-01T10:00:00.000Z/2026-03-01T11:00:00.000Z";

fn deep_files(scene: &Scene) -> Vec<String> {
    if !is_druid27() {
        return s3_keys("deep", &format!("segments/{}/", scene.name));
    }
    let folder = std::path::PathBuf::from(stack(&["path", "druid/deep"])).join(&scene.name);
    let mut files: Vec<String> = files_under(&folder).iter().map(|path| path.display().to_string()).collect();
    files.sort();
    files
}

fn act(task: &Value, action: Value) -> Value {
    druid::call("/druid/indexer/v1/action", Some(&json!({"task": task, "action": action})))["result"].take()
}

/// Starts a task that holds the hour, as a rival loader would.
fn rival(datasource: &str, priority: u32) -> Value {
    let id = format!("rival_{datasource}");
    let task = json!({"type": "noop", "id": id, "groupId": id, "dataSource": datasource, "runTime": 120_000, "context": {"priority": priority}});
    druid::submit(&task);
    assert_eq!(
        act(&task, json!({"type": "lockTryAcquire", "lockType": "EXCLUSIVE", "interval": THE_HOUR}))["revoked"],
        false
    );
    task
}

fn stop(task: &Value) {
    druid::call(&format!("/druid/indexer/v1/task/{}/shutdown", task["id"].as_str().unwrap()), Some(&json!({})));
}

#[test]
#[ignore = "needs scripts/stack"]
fn druid_compacts_our_segments_and_kills_only_the_unused_ones() {
    let scene = Scene::prices("direct");
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 11:00', 'next', 1), ('2026-03-02 00:00', 'other day', 2)");
    scene.ingest("2026-03-01/P2D", &[]).each("outcome");
    let (ours, before) = (deep_files(&scene), scene.served_prices());
    assert_eq!(ours.len(), 3);

    assert_eq!(druid::outcome(&druid::submit(&druid::compaction(&scene.name, "day"))), "SUCCESS");
    druid::await_newest(&scene.name);
    assert_eq!(scene.served_prices(), before);

    druid::call(
        &format!("/druid/coordinator/v1/datasources/{}/markUnused", scene.name),
        Some(&json!({"interval": "2026-03-01T10/2026-03-01T12"})),
    );
    let kill = json!({"type": "kill", "dataSource": scene.name, "interval": "2026-03-01/2026-03-03"});
    assert_eq!(druid::outcome(&druid::submit(&kill)), "SUCCESS");
    let left = deep_files(&scene);
    assert_eq!(ours.iter().map(|file| left.contains(file)).collect::<Vec<_>>(), [false, false, true]);
    assert_eq!(scene.served_prices(), before);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_load_wins_against_a_running_compaction() {
    let mut scene = Scene::prices("direct");
    scene.sqlite(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 400000)
         INSERT INTO prices SELECT '2026-03-01 11:00', 'sku ' || i, 1 FROM n",
    );
    scene.ingest("2026-03-01T10/PT2H", &[]).ends(&["loaded"; 2]);
    scene.sqlite("UPDATE prices SET price = 9 WHERE sku = 'tea'");

    // The compaction starts, and has its lock, just as the load asks for its own.
    let mut compaction = druid::compaction(&scene.name, "day");
    let (name, id) = (scene.name.clone(), format!("compact_{}", scene.name));
    compaction["id"] = id.as_str().into();
    let start = move |_: &Seen| {
        druid::submit(&compaction);
        let locked = || match is_druid27() {
            true => druid::call("/druid/indexer/v1/lockedIntervals", Some(&json!({&name: 1}))),
            false => druid::call("/druid/indexer/v1/activeLocks", Some(&json!([{"datasource": name, "priority": 1}]))),
        };
        wait_until("the compaction has its lock", || locked().to_string().contains("2026-03-01T"));
        Fault::None
    };
    let _proxy = Proxy::before_druid(&mut scene, once("\"noop\",\"id\":\"segmill_t", start));
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(druid::outcome(&id), "FAILED");
    let hour = json!({"queryType": "timeseries", "granularity": "all", "intervals": [THE_HOUR],
                      "aggregations": [{"type": "longSum", "name": "sum", "fieldName": "price_e2"}]});
    assert_eq!(druid::query(&scene.name, hour)[0]["result"]["sum"], 900 + 215 + 109);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_held_lock_is_waited_for_but_not_for_ever() {
    let mut scene = Scene::prices("direct");
    let rival = rival(&scene.name, 50);
    let patient = scene.druid.clone();
    scene.druid += "lock_timeout = '1s'";
    scene.ingest(HOUR, &[]).fails(5, &["another task holds a lock"]);
    assert_eq!(deep_files(&scene), [""; 0], "uploads that were never published are removed");

    scene.druid = patient;
    let mut tries = 0;
    let _proxy = Proxy::before_druid(&mut scene, move |seen| {
        tries += usize::from(seen.has("lockTryAcquire"));
        if tries == 3 && seen.has("lockTryAcquire") {
            stop(&rival);
        }
        Fault::None
    });
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_revoked_lock_or_an_expired_holder_is_replaced() {
    let revoke: fn(&str, &Value) = |datasource, _| stop(&rival(datasource, 75));
    let expire: fn(&str, &Value) = |_, holder| drop(druid::outcome(holder["id"].as_str().unwrap()));
    for interfere in [revoke, expire] {
        let mut scene = Scene::prices("direct");
        let name = scene.name.clone();
        let before_commit = move |seen: &Seen| {
            interfere(&name, &serde_json::from_slice::<Value>(&seen.body).unwrap()["task"]);
            Fault::None
        };
        let proxy = Proxy::before_druid(&mut scene, once(COMMIT, before_commit));
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        assert!(proxy.seen(COMMIT).len() > 1);
        assert_eq!((scene.served_prices().as_str(), druid::segments(&scene.name).len()), (FIRST_PRICES, 1));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn after_a_lost_reply_it_looks_before_it_acts() {
    for (fault, commits) in [(Fault::LoseReply, 1), (Fault::Refuse(503), 2)] {
        let mut scene = Scene::prices("direct");
        let proxy = Proxy::before_druid(&mut scene, once(COMMIT, |_| fault));
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        assert!(proxy.seen(COMMIT).len() >= commits);
        assert_eq!((scene.served_prices().as_str(), druid::segments(&scene.name).len()), (FIRST_PRICES, 1));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn files_that_may_be_published_are_kept() {
    let mut scene = Scene::prices("direct");
    let mut is_cut_off = false;
    let _proxy = Proxy::before_druid(&mut scene, move |seen| match is_cut_off {
        true => Fault::Refuse(502),
        false if seen.has(COMMIT) => (is_cut_off = true, Fault::LoseReply).1,
        false => Fault::None,
    });
    scene.ingest(HOUR, &[]).fails(4, &["is not known"]);
    druid::await_newest(&scene.name);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_version_from_the_future_is_not_published_under() {
    let mut scene = Scene::prices("direct");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    let (served, mut future) = (deep_files(&scene), druid::segments(&scene.name).remove(0));
    // An append lock is the one kind that lets a segment's version exceed its own.
    future["version"] = "2999-01-01T00:00:00.000Z".into();
    let holder =
        json!({"type": "noop", "id": format!("future_{}", scene.name), "dataSource": scene.name, "runTime": 60_000});
    druid::submit(&holder);
    act(&holder, json!({"type": "lockTryAcquire", "lockType": "APPEND", "interval": THE_HOUR}));
    assert_eq!(act(&holder, json!({"type": COMMIT, "segments": [future]}))["success"], true);
    stop(&holder);

    scene.druid += "load_timeout = '20s'";
    scene.ingest(HOUR, &["--force"]).fails(3, &["version 2999-01-01", "would hide"]);
    assert_eq!(deep_files(&scene), served);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_deep_storage_that_druid_does_not_read_leaves_the_old_rows() {
    let mut scene = Scene::prices("direct");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.sqlite("UPDATE prices SET price = 9");
    scene.druid = format!("url = '{}'\ndeep_storage = '/proc/self/cwd/deep'\nload_timeout = '8s'", url(18888));
    let ingest = |scene: &Scene| {
        crate::support::Ran::from(
            scene.command("ingest", &["--interval", HOUR]).current_dir(scene.folder.path()).output().unwrap(),
        )
    };
    ingest(&scene).fails(2, &["but Druid's is in s3://deep"]);
    assert_eq!(scene.staged_files().len(), 1, "it failed before staging");

    let _proxy =
        Proxy::before_druid(
            &mut scene,
            |seen| if seen.has("/status/properties") { Fault::Refuse(403) } else { Fault::None },
        );
    ingest(&scene).fails(4, &["no Historical loaded", "`deep_storage`", "withdrawn"]);
    assert_eq!((scene.served_prices().as_str(), druid::segments(&scene.name).len()), (FIRST_PRICES, 1));
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_crash_before_or_after_the_commit_is_put_right_by_the_next_run() {
    for (moment, is_published) in [(COMMIT, false), ("lockRelease", true)] {
        let mut scene = Scene::prices("direct");
        scene.ingest(HOUR, &[]).ends(&["loaded"]);
        scene.sqlite("UPDATE prices SET sku = 'chai' WHERE sku = 'tea'");
        let ((reached, has_reached), (killed, is_killed)) = (mpsc::channel(), mpsc::channel());
        let stall = move |_: &Seen| {
            reached.send(()).unwrap();
            is_killed.recv().map(|()| Fault::Refuse(502)).unwrap()
        };
        let _proxy = Proxy::before_druid(&mut scene, once(moment, stall));
        let mut run = scene.command("ingest", &["--interval", HOUR]).stderr(Stdio::null()).spawn().unwrap();
        has_reached.recv().unwrap();
        run.kill().and_then(|()| run.wait()).unwrap();
        killed.send(()).unwrap();

        druid::await_newest(&scene.name);
        assert_eq!(scene.served_prices().contains("chai"), is_published);
        wait_until("the holder has ended", || {
            druid::tasks(&scene.name).iter().all(|task| task["statusCode"] != "RUNNING")
        });
        // Recovery records what was published, which leaves the load itself nothing to do.
        let outcome = if is_published { "unchanged" } else { "loaded" };
        assert_eq!(scene.ingest(HOUR, &[]).ends(&[outcome]).each("version"), ["2"]);
        assert_eq!(scene.served_prices(), FIRST_PRICES.replace("tea", "chai"));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn it_follows_the_overlord_to_its_new_leader() {
    let mut scene = Scene::prices("direct");
    let mut leaderless = 0..2;
    let _proxy = Proxy::before_druid(&mut scene, move |seen| match seen.has("lockTryAcquire") || seen.has(COMMIT) {
        true if leaderless.next().is_some() => Fault::Refuse(503),
        true => Fault::Redirect(format!("{}/druid/indexer/v1/action", url(18081))),
        false => Fault::None,
    });
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), FIRST_PRICES);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_indexer_engine_too_gives_up_on_a_held_lock() {
    let mut scene = Scene::prices("indexer");
    let rival = rival(&scene.name, 50);
    scene.druid += "lock_timeout = '2s'";
    scene.ingest(HOUR, &[]).fails(5, &["no slot or no lock", "was stopped"]);
    stop(&rival);
    assert_eq!(druid::segments(&scene.name).len(), 0);
}
