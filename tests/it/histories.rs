//! Random histories of changes, against a model that keeps everything in memory.

use std::collections::BTreeMap;

use fastrand::Rng;
use segmill::interval::Interval;
use segmill::ledger::Ledger;
use segmill::run::{self, Options};
use segmill::stage;
use segmill::transform::Cell;
use serde_json::{Value, json};

use crate::staging::{open, uploads};
use crate::support::{HOUR_MILLIS, RUNTIME, Scene, druid, postgres};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    /// Versions come in any order, and deletes have them too.
    Versioned,
    /// Versions grow from file to file, and a delete has only its key.
    BareDeletes,
    /// Only the order of files and rows decides.
    Unversioned,
    TimeInKey,
    /// Files come in order, and changes often leave the note out.
    Kept,
}

#[derive(Debug, Clone)]
struct Change {
    is_delete: bool,
    shop: Option<u8>,
    id: u8,
    hour: i64,
    version: Option<u32>,
    price: i64,
    note: Option<u32>,
}

/// Hour, shop, id, price and note.
type Row = (i64, Option<String>, i64, i64, Option<String>);

fn model(kind: Kind, files: &BTreeMap<usize, Vec<Change>>) -> Vec<Row> {
    let mut latest = BTreeMap::<_, Change>::new();
    for mut change in files.values().flatten().cloned() {
        let key = (change.shop, change.id, (kind == Kind::TimeInKey).then_some(change.hour));
        let old = latest.get(&key);
        if change.is_delete && change.version.is_none() {
            change.version = old.and_then(|old| old.version);
        }
        if kind == Kind::Kept {
            change.note = change.note.or(old.filter(|old| !old.is_delete).and_then(|old| old.note));
        }
        if kind == Kind::Unversioned || old.is_none_or(|old| change.version >= old.version) {
            latest.insert(key, change);
        }
    }
    let row = |change: Change| {
        (
            change.hour,
            change.shop.map(|shop| "s".repeat(shop.into())),
            change.id.into(),
            change.price,
            change.note.map(|note| format!("n{note}")),
        )
    };
    let mut rows: Vec<Row> = latest.into_values().filter(|change| !change.is_delete).map(row).collect();
    rows.sort();
    rows
}

fn history(kind: Kind, random: &mut Rng) -> Vec<Vec<Change>> {
    let (mut files, mut clock) = (Vec::<Vec<Change>>::new(), 8);
    let is_ordered = matches!(kind, Kind::BareDeletes | Kind::Kept);
    for _ in 0..12 {
        let mut changes = Vec::new();
        for _ in 0..random.usize(1..50) {
            clock += random.u32(..2);
            let is_delete = random.u8(..4) == 0;
            let version = if is_ordered { Some(clock).filter(|_| !is_delete) } else { Some(random.u32(5..15)) };
            let (shop, note) =
                (Some(random.u8(..3)).filter(|&shop| shop < 2), Some(random.u32(..99)).filter(|_| random.bool()));
            changes.push(Change {
                is_delete,
                shop,
                id: random.u8(..9),
                hour: random.i64(0..5),
                version,
                price: random.i64(0..999),
                note,
            });
        }
        // Some files repeat an earlier one.
        files.push(files.get(random.usize(..30)).filter(|_| !is_ordered).cloned().unwrap_or(changes));
    }
    files
}

fn as_json(kind: Kind, change: &Change) -> Value {
    // Longer than 128 bits, and of two lengths, so that neither numbers nor plain text would compare them.
    let version = change.version.map(|version| format!("{version}{:040}", 0));
    let mut line = json!({"op": "D", "shop": change.shop.map(|shop| "s".repeat(shop.into())), "id": change.id, "version": version});
    if !change.is_delete || kind == Kind::TimeInKey {
        line["at"] = json!(HOUR_MILLIS + change.hour * 3_600_000);
    }
    if !change.is_delete {
        (line["op"], line["price"], line["note"]) =
            (json!("U"), json!(change.price), json!(change.note.map(|note| format!("n{note}"))));
    }
    line
}

fn staged_rows(scene: &Scene) -> Vec<Row> {
    let ((job, store), mut rows) = (open(scene), Vec::new());
    let ledger = RUNTIME.block_on(Ledger::open(&store, &job.datasource)).unwrap();
    let chunks: Vec<Interval> = ledger.chunks().map(|(chunk, _)| chunk).collect();
    for staged in RUNTIME.block_on(ledger.current(&chunks)).unwrap().into_values().map(|version| version.staged) {
        for file in &staged.files {
            let mut keep = |stored: segmill::transform::Stored| {
                for row in 0..stored.rows() {
                    let long =
                        |field: usize| if let Cell::Long(value) = stored.columns[field].cell(row) { value } else { -1 };
                    let text = |field: usize| {
                        if let Cell::String(text) = stored.columns[field].cell(row) {
                            Some(text.into_owned())
                        } else {
                            None
                        }
                    };
                    assert!(staged.chunk.holds(long(0)));
                    rows.push(((long(0) - HOUR_MILLIS) / 3_600_000, text(2), long(3), long(4), text(5)));
                }
                Ok(())
            };
            stage::read(&uploads(&store), &staged, file, &staged.fields, &mut keep).unwrap();
        }
    }
    rows.sort();
    rows
}

fn check(kind: Kind, seed: u64) -> (Scene, Vec<Row>) {
    let scene = Scene::new(&format!(
        "datasource = '{{name}}'\ntime = 'at'\nmode = 'upsert'\nformat = '{}'\nkey = ['shop', 'id'{}]\n{}\n[source]\nfiles = 'in/*'\nop = 'op'\n\
         [columns]\nat = {{ type = 'timestamp', format = 'epoch_ms' }}\nshop = 'string'\nid = 'long'\nprice = 'long'\n\
         note = {{ type = 'string', keep = {} }}\nversion = {{ type = 'string', load = false }}",
        if seed % 4 == 3 { "json" } else { "parquet" },
        if kind == Kind::TimeInKey { ", 'at'" } else { "" },
        if kind == Kind::Unversioned { "" } else { "latest_by = 'version'" },
        kind == Kind::Kept,
    ));
    // Behind a drop rule the merge is the same and nothing is published, so a run takes milliseconds.
    druid::call(&format!("/druid/coordinator/v1/rules/{}", scene.name), Some(&json!([{"type": "dropForever"}])));
    let mut random = Rng::with_seed(seed);
    let mut waiting: Vec<(usize, Vec<Change>)> = history(kind, &mut random).into_iter().enumerate().rev().collect();
    if kind != Kind::Kept {
        random.shuffle(&mut waiting);
    }
    let (mut arrived, job) = (BTreeMap::new(), open(&scene).0);
    while !waiting.is_empty() {
        for (number, changes) in waiting.split_off(waiting.len().saturating_sub(random.usize(..4))) {
            scene.write(
                &format!("in/part-{number}"),
                changes.iter().map(|change| format!("{}\n", as_json(kind, change))).collect::<String>(),
            );
            arrived.insert(number, changes);
        }
        let options = Options {
            allow_schema_change: false,
            memory: [2 << 10, 16 << 10, 1 << 30][random.usize(..3)],
            now: None,
            force: false,
            allow_shrink: false,
        };
        let report = match random.u8(..8) {
            0 => RUNTIME
                .block_on(run::adopt(&job, options, &|_| {}))
                .and_then(|_| RUNTIME.block_on(run::ingest(&job, &[], options, &|_| {}))),
            _ => RUNTIME.block_on(run::ingest(&job, &[], options, &|_| {})),
        };
        assert_eq!(report.unwrap().error(), None, "{kind:?}, seed {seed}");
        assert_eq!(staged_rows(&scene), model(kind, &arrived), "{kind:?}, seed {seed}, after {:?}", arrived.keys());
    }
    (scene, model(kind, &arrived))
}

#[test]
#[ignore = "needs scripts/stack"]
fn random_histories_match_the_model() {
    for kind in [Kind::Versioned, Kind::BareDeletes, Kind::Unversioned, Kind::TimeInKey, Kind::Kept] {
        (1..8).for_each(|seed| drop(check(kind, seed)));
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn expired_rows_are_served_once_the_rule_is_gone_and_their_chunks_are_named() {
    let (scene, rows) = check(Kind::Versioned, 0);
    assert!(scene.states().contains(&"expired".to_owned()) && druid::tasks(&scene.name).is_empty());
    druid::call(&format!("/druid/coordinator/v1/rules/{}", scene.name), Some(&json!([])));
    scene.ingest("2026-03-01T10/PT5H", &[]).each("outcome");
    let mut expected: Vec<String> =
        rows.iter().map(|(hour, shop, id, price, _)| format!("{}h {} {id} {price}", 10 + hour, json!(shop))).collect();
    expected.sort();
    assert_eq!(scene.served(&["shop", "id", "price"]), expected);
}

#[test]
#[ignore = "needs scripts/stack"]
fn changes_from_a_database_match_its_own_merge() {
    let scene = Scene::new(
        "datasource = '{name}'\ntime = 'at'\nmode = 'upsert'\nkey = ['shop', 'id']\nlatest_by = 'stamp'\n\
         [source]\ndatabase = 'pg'\ntable = '{name}_log'\nop = 'op'\nchanged_at = 'stamp'\n\
         [columns]\nat = 'timestamp'\nshop = 'string'\nid = 'long'\nprice = 'decimal(8,2)'\nstamp = 'timestamp'",
    );
    let sql = |text: &str| postgres(&text.replace("NAME", &scene.name));
    sql("CREATE TABLE NAME (at timestamptz, shop text, id int, price numeric(8,2));
         CREATE TABLE NAME_log (LIKE NAME, op char, batch int, stamp timestamptz)");
    for (batch, engine) in ["direct", "indexer", "direct", "indexer"].into_iter().enumerate() {
        // Versions differ by single microseconds, and the default overlap reads every earlier batch again.
        sql(&"SELECT setseed(0.BATCH);
              INSERT INTO NAME_log
              SELECT CASE WHEN op <> 'D' THEN timestamptz '2026-03-01 10:00Z' + random() * interval '4 hours' END,
                     (ARRAY['a', '', NULL])[1 + floor(random() * 3)], random() * 700, random() * 999, op, BATCH, now() + i * interval '1 us'
              FROM (SELECT i, (ARRAY['I', 'U', 'U', 'D'])[1 + floor(random() * 4)] AS op FROM generate_series(1, 3000) AS i) AS ops;
              MERGE INTO NAME AS t
              USING (SELECT DISTINCT ON (shop, id) * FROM NAME_log WHERE batch = BATCH ORDER BY shop, id, stamp DESC) AS s
              ON t.id = s.id AND t.shop IS NOT DISTINCT FROM s.shop
              WHEN MATCHED AND op = 'D' THEN DELETE
              WHEN MATCHED THEN UPDATE SET at = s.at, price = s.price
              WHEN NOT MATCHED AND op <> 'D' THEN INSERT VALUES (s.at, s.shop, s.id, s.price)"
            .replace("BATCH", &batch.to_string()));
        scene.run("ingest", &["--engine", engine]).ends(&["loaded"; 4]);
        let merged = sql(
            "SELECT format('%sh %s %s %s', to_char(at AT TIME ZONE 'UTC', 'HH24'), coalesce(to_json(shop)::text, 'null'), id, (price * 100)::int) FROM NAME",
        );
        let mut merged: Vec<String> = merged.into_iter().flatten().flatten().collect();
        merged.sort();
        assert!(merged.len() > 1000 && scene.served(&["shop", "id", "price_e2"]) == merged, "batch {batch}");
    }
    scene.upsert().ends(&["unchanged"; 4]);
}
