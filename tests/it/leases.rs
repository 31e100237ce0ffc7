//! One writer for each chunk, and what happens to one that stalls, crashes or is told to stop.

use std::time::Duration;

use segmill::error::Kind;
use segmill::ledger::{Entry, Event, Ledger, Terms};
use segmill::version::{Cause, Version};

use crate::staging::{open, stage_hour};
use crate::support::proxy::{Fault, Proxy, stall};
use crate::support::{
    ENGINES, ENVIRONMENT, FIRST_PRICES, HOUR, RUNTIME, Ran, Scene, druid, s3_keys, signal, url, wait_until,
};

const SUBMIT: &str = "POST /druid/indexer/v1/task";

#[test]
fn the_ledger_replays_across_checkpoints_and_refuses_a_run_that_lost_its_lease() {
    let scene = Scene::prices("direct");
    let ((job, store), staged) = (open(&scene), stage_hour(&scene).unwrap());
    let (chunk, now, minute) = (staged.chunk, chrono::Utc::now(), Duration::from_mins(1));
    let commit = |number| Event::Commit(vec![Entry::Version(Version::new(number, Cause::Load, staged.clone()))]);
    RUNTIME.block_on(async {
        let open = async || Ledger::open(&store, &job.datasource).await.unwrap();
        let (mut slow, mut beside, mut quick) = (open().await, open().await, open().await);
        let both = job.calendar.chunks("2026-03-01T10/PT2H").unwrap();
        let held = beside.lease("beside", &both[1..], minute, Terms::default()).await.unwrap();
        assert_eq!(quick.lease("quick", &both, minute, Terms::default()).await.err().unwrap().kind, Kind::Busy);
        // Dropped, it is no longer renewed.
        drop(slow.lease("slow", &[chunk], Duration::ZERO, Terms::default()).await.unwrap());
        let taken = quick.lease("quick", &both, minute, Terms { takes_any: true, is_brief: false }).await.unwrap();
        assert_eq!(taken.chunks, [chunk]);
        for number in 1..=70 {
            quick.append("quick", now, commit(number)).await.unwrap();
        }
        beside.append("beside", now, Event::Commit(vec![Entry::Checked(held.chunks[0])])).await.unwrap();
        assert_eq!(slow.append("slow", now, commit(1)).await.unwrap_err().kind, Kind::Busy);

        // Records before the last checkpoint are not needed to open it.
        let record = |number: u64| format!("store/{}/ledger/{number:020}.json", scene.name);
        std::fs::remove_file(scene.path(&record(60))).unwrap();
        assert_eq!(open().await.current(&[chunk]).await.unwrap()[&chunk].number, 70);
        scene.write(&record(73), r#"{"format": 3, "event": "unheard of"}"#);
    });
    scene.run("status", &[]).fails(2, &["ledger format 3", "upgrade"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn eight_racing_runs_leave_one_consistent_result() {
    for scene in [Scene::prices("direct"), Scene::prices("indexer").on_s3(&url(18333))] {
        let mut commands: Vec<_> = (0..8).map(|_| scene.command("ingest", &["--interval", HOUR])).collect();
        let ran: Vec<Ran> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                commands.iter_mut().map(|command| scope.spawn(|| Ran::from(command.output().unwrap()))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert!(ran.iter().all(|ran| matches!(ran.code, Some(0 | 5))), "{ran:?}");
        assert_eq!(ran.iter().filter(|ran| ran.json["chunks"][0]["outcome"] == "loaded").count(), 1);
        assert_eq!((scene.served_prices().as_str(), druid::tasks(&scene.name).len()), (FIRST_PRICES, 1));
        assert_eq!(scene.run("verify", &["--source"]).each("version"), ["1"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_run_frozen_past_its_lease_does_no_harm_when_it_wakes() {
    let moments = [
        ("indexer", SUBMIT),
        ("indexer", "loadstatus"),
        ("direct", "segments?full"),
        ("direct", "segmentTransactionalInsert"),
    ];
    for (engine, moment) in moments {
        let mut scene = Scene::prices(engine);
        scene.store += "\nlease = '3s'";
        let (decide, has_stalled, go_on) = stall(moment);
        let proxy = Proxy::before_druid(&mut scene, decide);
        let frozen = scene.start("ingest", &["--interval", HOUR]);
        has_stalled.wait();
        scene.druid = scene.druid.replace(&proxy.url, &url(18888));
        assert_eq!(scene.states(), ["running"]);
        scene.ingest(HOUR, &[]).fails(5, &["another run", "holds 2026-03-01T10"]);

        signal(frozen.id(), "STOP");
        scene.sqlite("UPDATE prices SET sku = 'newer' WHERE sku = 'tea'");
        wait_until("the lease has run out", || scene.ingest(HOUR, &[]).code == Some(0));
        scene.run("gc", &[]);
        drop(go_on);
        signal(frozen.id(), "CONT");
        let woken = Ran::of(frozen);
        assert!(matches!(woken.code, Some(4 | 5)), "{engine} at {moment}: {woken:?}");
        assert_eq!(scene.served_prices(), FIRST_PRICES.replace("tea", "newer"));
        assert_eq!(scene.run("verify", &["--source"]).each("outcome"), ["agrees"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_store_that_ignores_a_condition_is_refused() {
    for header in ["if-match", "if-none-match"] {
        // The header is signed and cannot be taken out, so the proxy says yes in the store's place.
        let mut writes = 0;
        let proxy = Proxy::before(18333, move |seen| {
            writes += usize::from(seen.line.starts_with("PUT"));
            if writes > 1 && seen.condition == Some(header) { Fault::Refuse(200) } else { Fault::None }
        });
        let scene = Scene::prices("indexer").on_s3(&proxy.url);
        scene.ingest(HOUR, &[]).fails(2, &["the store ignores If-"]);
        assert!(druid::tasks(&scene.name).is_empty());
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_signal_says_how_far_the_run_got_and_the_next_finishes_its_publish() {
    for (engine, name) in ENGINES.into_iter().zip(["INT", "TERM"]) {
        let mut scene = Scene::prices(engine).on_s3(&url(18333));
        for (moment, state) in [("segments?full", "Nothing was published"), ("loadstatus", "The next run finishes it")]
        {
            let (decide, has_stalled, go_on) = stall(moment);
            let proxy = Proxy::before_druid(&mut scene, decide);
            let run = scene.start("ingest", &["--interval", HOUR]);
            has_stalled.wait();
            signal(run.id(), name);
            Ran::of(run).fails(4, &["stopped by a signal", state]);
            assert_eq!(
                s3_keys("stage", &format!("tests/{}/data/", scene.name)).len(),
                usize::from(moment == "loadstatus")
            );
            drop(go_on);
            proxy.remove_from(&mut scene);
        }
        let next = scene.ingest(HOUR, &[]).ends(&["unchanged"]);
        assert!(next.stderr.contains("is now finished"), "{}", next.stderr);
        assert_eq!((scene.served_prices().as_str(), druid::tasks(&scene.name).len()), (FIRST_PRICES, 1));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_cut_connection_and_a_full_disk_lose_nothing() {
    let job = |delay: f64| {
        format!(
            "datasource = '{{name}}'\ntime = 'at'\nengine = 'direct'\nkey = 'n'\ncolumns = {{ at = 'timestamp', n = 'long' }}
             [source]\ndatabase = 'pg'\nquery = \"SELECT at, n FROM t, pg_sleep((n = 200000)::int * {delay}) AS {{name}}\""
        )
    };
    let mut scene = Scene::new(&job(0.0)).with_postgres().on_s3(&url(18333));
    scene.pg("CREATE TABLE t AS SELECT timestamptz '2026-03-01 10:00' AS at, 1 AS n");
    scene.ingest(HOUR, &[]).ends(&["loaded"]);
    scene.pg("INSERT INTO t SELECT at, generate_series(2, 400000) FROM t");

    let mut limited = std::process::Command::new("sh");
    let segmill = scene.command("ingest", &["--interval", HOUR, "--memory", "32MiB"]);
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 64; exec \"$@\"", "sh"])
        .arg(segmill.get_program())
        .args(segmill.get_args());
    limited.envs(ENVIRONMENT);
    Ran::from(limited.output().unwrap()).fails(4, &["cannot spill to", "Nothing was published"]);

    scene.job = job(100.0);
    let run = scene.start("ingest", &["--interval", HOUR]);
    let cut = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'COPY%{}%' AND now() - query_start > '2 s'",
        scene.name
    );
    wait_until("the COPY is cut", || !scene.pg(&cut).is_empty());
    Ran::of(run).fails(4, &["PostgreSQL", "Nothing was published"]);
    assert_eq!(scene.run("verify", &[]).each("rows"), ["1"]);
    scene.job = job(0.0);
    assert_eq!(scene.ingest(HOUR, &[]).each("rows"), ["400000"]);
}
