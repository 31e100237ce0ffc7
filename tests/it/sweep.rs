//! Fails each call of a load in turn, while a reader watches. `SWEEP_SHARE=1` runs every case, and `SWEEP_SEED` picks others.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::support::proxy::{Fault, Proxy, Seen};
use crate::support::{HOUR, Ran, Scene, TABLE, relay, signal, wait_until};

/// A call that repeats more often than this is a poll.
const MOST_REPEATS: usize = 4;

#[derive(Debug, Clone, Copy)]
enum Way {
    /// With an answer that is not retried.
    Refused,
    ReplyLost,
    /// The service acts, and the process is dead before the reply.
    Killed,
}

/// A kind of call, and which of that kind.
type Call = (String, usize);

#[derive(Default)]
struct Saboteur {
    counts: HashMap<String, usize>,
    aim: Option<(Call, Way)>,
    process: u32,
}

impl Saboteur {
    fn decide(&mut self, seen: &Seen) -> Fault {
        let body: Value = serde_json::from_slice(&seen.body).unwrap_or_default();
        let is_name = |step: &&str| !step.contains(|c: char| c.is_ascii_digit()) || ["v1", "v2"].contains(step);
        let steps = seen.line.replace("%2F", "/");
        let mut kind = steps.split(['/', '?', '&']).filter(is_name).collect::<Vec<_>>().join("/");
        kind.extend([&body["queryType"], &body["action"]["type"]].into_iter().filter_map(Value::as_str));
        let count = self.counts.entry(kind.clone()).or_default();
        *count += 1;
        match self.aim.take_if(|(call, _)| *call == (kind, *count)).map(|(_, way)| way) {
            None => Fault::None,
            Some(Way::Refused) => Fault::Refuse(400),
            Some(Way::ReplyLost) => Fault::LoseReply,
            Some(Way::Killed) => (signal(self.process, "KILL"), Fault::None).1,
        }
    }
}

fn setting(name: &str, default: f64) -> f64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// In each round every price is the round's number, and one key moves between two hours.
fn sweep(engine: &str, is_upsert: bool) {
    let saboteur = Arc::new(Mutex::new(Saboteur::default()));
    let decide = || {
        let saboteur = saboteur.clone();
        move |seen: &Seen| saboteur.lock().unwrap().decide(seen)
    };
    let store = Proxy::before(18333, decide());
    let mut scene = Scene::prices(engine).on_s3(&store.url);
    let _druid = Proxy::before_druid(&mut scene, decide());
    if scene.has_table() {
        relay::before_postgres(&mut scene, decide());
    }
    scene.store += "\nlease = '6s'";
    if is_upsert {
        scene.job = format!(
            "mode = 'upsert'\nkey = 'sku'\n{}",
            scene.job.replace("[columns]", "changed_at = 'changed'\n[columns]")
        );
    }
    scene.sqlite("ALTER TABLE prices ADD changed; INSERT INTO prices VALUES ('2026-03-01 11:00', 'oil', 0, NULL)");
    let flags: &[&str] = if is_upsert { &[] } else { &["--interval", HOUR] };
    let mut rounds = 0..;
    let mut load = |aim: Option<(Call, Way)>| {
        let round = rounds.next().unwrap();
        scene.sqlite(&format!(
            "UPDATE prices SET price = {round}, changed = datetime('now'); UPDATE prices SET at = '2026-03-01 1{}:59' WHERE sku = 'tea'",
            round % 2
        ));
        let mut armed = saboteur.lock().unwrap();
        let run = scene.start("ingest", flags);
        *armed = Saboteur { counts: HashMap::new(), aim, process: run.id() };
        drop(armed);
        let ran = Ran::of(run);
        (round, ran, saboteur.lock().unwrap().aim.take().is_none())
    };
    for _ in 0..2 {
        load(None).1.each("outcome");
    }
    let counts = std::mem::take(&mut saboteur.lock().unwrap().counts);
    let mut calls: Vec<Call> = counts
        .into_iter()
        .flat_map(|(kind, count)| (1..=count.min(MOST_REPEATS)).map(move |nth| (kind.clone(), nth)))
        .collect();
    calls.sort();
    let mut cases: Vec<_> = calls
        .iter()
        .flat_map(|call| [Way::Refused, Way::ReplyLost, Way::Killed].map(|way| (call.clone(), way)))
        .collect();
    fastrand::Rng::with_seed(setting("SWEEP_SEED", 1.0) as u64).shuffle(&mut cases);
    cases.truncate((cases.len() as f64 * setting("SWEEP_SHARE", 0.08)).ceil() as usize);

    let hours = if is_upsert { &["10h", "11h"][..] } else { &["10h"] };
    // Each hour's round, having checked that it has all the rows of that round and no others.
    let served_rounds = || {
        let rows = scene.served(&["price_e2"]);
        let round_of = |hour: &&str| {
            let prices: Vec<usize> =
                rows.iter().filter_map(|row| row.strip_prefix(hour)?.trim().parse().ok()).collect();
            let round = prices.first().expect("a gap") / 100;
            assert_eq!(
                prices,
                vec![round * 100; if *hour == "10h" { 4 - round % 2 } else { 1 + round % 2 }],
                "a mix in {hour}"
            );
            round
        };
        hours.iter().map(round_of).collect::<Vec<_>>()
    };
    let is_over = AtomicBool::new(false);
    let (mut hit, mut reads) = (0, 0);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                served_rounds();
                reads += 1;
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        let swept = scope.spawn(|| {
            for case in cases {
                let (round, ran, was_hit) = load(Some(case.clone()));
                hit += usize::from(was_hit);
                assert!(ran.code != Some(1) && ran.code != Some(3), "{case:?}: {}", ran.stderr);
                assert!(ran.code != Some(0) || served_rounds().iter().all(|&served| served == round), "{case:?}");
                // A lease that could not be given back has to run out.
                let mut next = None;
                wait_until("the lease is free", || next.insert(scene.run("ingest", flags)).code != Some(5));
                assert_eq!(next.as_ref().unwrap().code, Some(0), "{case:?}: {ran:?} {next:?}");
                assert!(served_rounds().iter().all(|&served| served == round), "{case:?}");
                assert!(!scene.has_table() || scene.shadows().is_empty(), "{case:?}");
                assert_eq!(scene.run("gc", &[]).code, Some(0), "{case:?}");
                let verified = scene.run("verify", &["--source"]);
                assert_eq!(verified.code, Some(0), "{case:?}: {verified:?}");
            }
        });
        let swept = swept.join();
        is_over.store(true, Ordering::Relaxed);
        assert!(reader.join().is_ok() && swept.is_ok());
    });
    assert!(hit > 0);
    println!(
        "{engine}, {}: {hit} faults among {} calls, and {reads} reads",
        if is_upsert { "upsert" } else { "replace" },
        calls.len()
    );
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_replacement_on_the_indexer_engine() {
    sweep("indexer", false);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_on_the_indexer_engine() {
    sweep("indexer", true);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_replacement_on_the_direct_engine() {
    sweep("direct", false);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_on_the_direct_engine() {
    sweep("direct", true);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_replacement_in_postgres() {
    sweep(TABLE, false);
}

#[test]
#[ignore = "needs scripts/stack"]
fn an_upsert_in_postgres() {
    sweep(TABLE, true);
}
