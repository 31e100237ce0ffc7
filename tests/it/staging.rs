//! Reading, staging and the ledger on a folder, through the library. None of this needs a service.

use segmill::error::{Kind, Result};
use segmill::figures::{Digest, Figures};
use segmill::job::Job;
use segmill::part::Values;
use segmill::source::{Reading, Scope};
use segmill::stage::{self, Settings, Stager};
use segmill::store::{Store, Uploads};
use segmill::transform::{Flow, Stored};
use segmill::version::Staged;

use crate::support::{HOUR, PRICES_JOB, RUNTIME, Scene};

pub fn uploads(store: &Store) -> Uploads {
    RUNTIME.block_on(async { Uploads::new(store, 0) })
}

pub fn open(scene: &Scene) -> (Job, Store) {
    let job = Job::load(&scene.save(), None).unwrap();
    let store = RUNTIME.block_on(Store::open(&job.store));
    (job, store)
}

fn stage_in(scene: &Scene, interval: &str, memory: usize) -> Result<Vec<Staged>> {
    stage_in_files(scene, interval, memory, usize::MAX)
}

fn stage_in_files(scene: &Scene, interval: &str, memory: usize, file_rows: usize) -> Result<Vec<Staged>> {
    let (job, store) = open(scene);
    let chunks = job.calendar.chunks(interval)?;
    let uploads = uploads(&store);
    let settings = Settings { run: &format!("run{}", getrandom::u64().unwrap()), memory, readers: 1, file_rows };
    let stager = Stager::new(&job, &chunks, settings, &uploads, &|_, _| Ok(()));
    let reading = {
        let _inside = RUNTIME.enter();
        Reading::open(&job, Scope::Chunks(&chunks), memory)?
    };
    stager.take(Flow::new(1, |drain| {
        reading
            .read(&|pour| drain(&mut |sink| pour(&mut |batch| sink(Stored::new(&job.schema, &batch.frame, None)?))))
            .map(drop)
    }))?;
    let staged = stager.finish()?;
    RUNTIME.block_on(uploads.flush()).map(|()| staged)
}

pub fn stage_hour(scene: &Scene) -> Result<Staged> {
    stage_in(scene, HOUR, 1 << 30).map(|mut staged| staged.remove(0))
}

fn with_rows(job: &str, rows: &str) -> Scene {
    let scene = Scene::new(job);
    scene.sqlite(&format!("INSERT INTO prices VALUES {rows}"));
    scene
}

#[test]
fn the_digest_is_fixed_and_tells_only_content_apart() {
    let digest = |rows: &[&str]| stage_hour(&with_rows(PRICES_JOB, &rows.join(","))).unwrap().digest;
    let [a, b, c] = [
        "('2026-03-01 10:00', 'tea', 4.5)",
        "('2026-03-01 10:00', '', NULL)",
        "('2026-03-01 10:30:00.000001', NULL, 0)",
    ];
    let original = digest(&[a, b, c]);
    // Ledgers hold these, so they may change only with the format version.
    assert_eq!(
        format!("{:032x} {:032x}", original.loaded, original.stored),
        "e8a806f03958d84e2532e1718b7746fb 076c489070b1bc3b181c414495b08651"
    );
    assert_eq!(digest(&[c, a, b]), original);

    let swapped = ["('2026-03-01 10:00', '', 4.5)", "('2026-03-01 10:00', 'tea', NULL)", c];
    for rows in [
        &[a, b, c, c][..],
        &[a, a, a, b, c],
        &[a, &b.replace("''", "NULL"), c],
        &[a, b, &c.replace("0)", "NULL)")],
        &swapped,
    ] {
        assert_ne!(digest(rows).loaded, original.loaded, "{rows:?}");
    }
    let finer = digest(&[a, b, &c.replace("000001", "000002")]);
    assert_eq!(finer.loaded, original.loaded);
    assert_ne!(finer.stored, original.stored);
}

#[test]
fn files_read_back_as_they_were_staged_however_they_are_cut() {
    let mut scene = Scene::new("");
    scene.sqlite(
        "ALTER TABLE prices ADD weight; ALTER TABLE prices ADD note;
         WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
         INSERT INTO prices SELECT printf('2026-03-01 1%d:%02d:00.%06d', i % 3, i * 7 % 60, i % 5 * i), nullif('sku ' || i % 9, 'sku 0'),
                                   nullif(i % 700, 7) / 4.0, nullif(i % 11, 3) / 7.0, 'a \"long\" note' || char(10, 0x1f600) || i FROM n",
    );
    let mut seen = Vec::new();
    for (format, memory) in
        [("", 1 << 30), ("", 1 << 20), ("format = 'json'", 1 << 20), ("format = 'json'\ncompression = 'gzip'", 1 << 30)]
    {
        scene.job = format!("{format}\n{PRICES_JOB}weight = 'double'\nnote = 'string'");
        let (store, chunks) = (open(&scene).1, stage_in(&scene, "2026-03-01T10/PT2H", memory).unwrap());
        for staged in &chunks {
            assert_eq!(staged.files.len() > 1, memory == 1 << 20);
            let (mut figures, mut digest) = (Figures::default(), Digest::default());
            for file in &staged.files {
                let part = stage::read_part(&uploads(&store), staged, file).unwrap();
                assert!(
                    matches!(part.columns[0].unpack(0..part.rows()), Values::Long(times) if times.values().is_sorted())
                );
                figures.add(Figures::of(&part));
                digest.add(Digest::of(&part, 2));
            }
            assert_eq!((&figures, digest), (&staged.figures, staged.digest));
        }
        seen.push(chunks.into_iter().map(|staged| (staged.rows(), staged.digest)).collect::<Vec<_>>());
    }
    assert_eq!([seen[0][0].0, seen[0][1].0], [6666, 6667]);
    assert!(seen.iter().all(|other| *other == seen[0]));
}

#[test]
fn a_changed_file_is_not_read_back() {
    let scene = Scene::prices("direct");
    let staged = stage_hour(&scene).unwrap();
    std::fs::write(&scene.staged_files()[0], "something else").unwrap();
    let error = stage::read_part(&uploads(&open(&scene).1), &staged, &staged.files[0]).unwrap_err();
    assert!(error.message.contains("has changed"), "{error}");
}

#[test]
fn an_invalid_value_names_its_column_and_row_unless_it_may_be_null() {
    let rows = "('2026-03-01 09:00', 'other hour', 'n/a'), ('2026-03-01 10:00', 'tea', 7), ('2026-03-01 10:01', 'rice', 7.255)";
    let error = stage_hour(&with_rows(PRICES_JOB, rows)).unwrap_err();
    assert_eq!(error.kind, Kind::Data);
    for words in ["column `price`: 7.255 is not a valid decimal(8,2)", "row 3", "sku = \"rice\"", "round = true"] {
        assert!(error.message.contains(words), "{error}");
    }
    for (option, sum) in [("on_invalid = 'null'", 700), ("round = true", 1426)] {
        let job = PRICES_JOB.replace("\"decimal(8,2)\"", &format!("{{ type = 'decimal(8,2)', {option} }}"));
        assert_eq!(stage_hour(&with_rows(&job, rows)).unwrap().figures.sums["price_e2"], sum);
    }
}

#[test]
fn bounds_compare_as_times_whatever_the_spelling() {
    let bounded = |filter: &str| {
        PRICES_JOB.replace("table = \"prices\"", &format!("query = 'SELECT * FROM prices WHERE {filter};'"))
    };
    let rows =
        "('2026-03-01T10:00:00Z', 'a', 1), ('2026-03-01 10:59:59.999999', 'b', 2), ('2026-03-01T19:30+09:00', 'c', 4),
                ('2026-03-01 11:00', 'next hour', 8), ('2026-03-01 10:30+01:00', 'hour before', 16)";
    let scene = with_rows(&bounded("at >= {{start}} AND at < {{end}}"), rows);
    assert_eq!(stage_hour(&scene).unwrap().figures.sums["price_e2"], 700);

    let stray = stage_hour(&with_rows(&bounded("at BETWEEN {{start}} AND {{end}}"), rows)).unwrap_err();
    assert!(
        stray.kind == Kind::Data && stray.message.contains("outside") && stray.message.contains("next hour"),
        "{stray}"
    );
    scene.sqlite("INSERT INTO prices VALUES ('1 March', 'unreadable', 1)");
    assert!(stage_hour(&scene).unwrap_err().message.contains("1 March"));
}

#[test]
fn a_doubtful_local_time_stops_only_the_hours_that_it_may_be_in() {
    let job = format!("timezone = 'Europe/Berlin'\n{PRICES_JOB}");
    let scene = with_rows(
        &job,
        "('2025-10-26 02:30', 'repeated', 1), ('2026-03-29 02:30', 'skipped', 1), ('2026-03-01 10:00', 'tea', 1)",
    );
    assert_eq!(stage_hour(&scene).unwrap().rows(), 1);
    let is_stopped = |hour| stage_in(&scene, hour, 1 << 30).is_err();
    assert_eq!(
        ["2025-10-25T23Z", "2025-10-26T00Z", "2025-10-26T01Z", "2025-10-26T02Z"].map(is_stopped),
        [false, true, true, false]
    );
    assert_eq!(["2026-03-29T00Z", "2026-03-29T01Z", "2026-03-29T02Z"].map(is_stopped), [true, true, false]);
}

#[test]
fn files_for_the_indexer_are_each_in_order_of_time_and_share_out_the_strings() {
    let scene = Scene::new(PRICES_JOB);
    scene.sqlite(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 60000)
         INSERT INTO prices SELECT printf('2026-03-01 10:%02d', i * 7 % 59), 'sku ' || (i % 12000), i FROM n",
    );
    let (whole, cut) = (stage_hour(&scene).unwrap(), stage_in_files(&scene, HOUR, 1 << 30, 20_000).unwrap().remove(0));
    assert_eq!((&cut.figures, cut.digest, cut.files.len()), (&whole.figures, whole.digest, 3));
    let (uploads, mut digest) = (uploads(&open(&scene).1), Digest::default());
    for file in &cut.files {
        let mut times = Vec::new();
        let mut keep = |stored: Stored| {
            times.extend_from_slice(stored.times());
            Ok(())
        };
        stage::read(&uploads, &cut, file, &cut.fields, &mut keep).unwrap();
        let part = stage::read_part(&uploads, &cut, file).unwrap();
        assert!(times.is_sorted() && part.columns[1].dictionary.len() == 4001);
        digest.add(Digest::of(&part, 2));
    }
    assert_eq!(digest, whole.digest);
}

#[test]
fn rows_that_are_spread_over_more_chunks_than_memory_can_fill_still_give_each_one_file() {
    // With few chunks they are put aside when memory is full, and with many at once.
    for (hours, memory) in [(40, 600_000), (700, 600_000)] {
        let scene = Scene::new(PRICES_JOB);
        scene.sqlite(&format!(
            "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 13999)
             INSERT INTO prices SELECT datetime('2026-03-01', (i % {hours}) || ' hours'), nullif('sku-' || i % 91, 'sku-3'), i FROM n"
        ));
        let [tight, roomy] =
            [memory, 1 << 30].map(|memory| stage_in(&scene, &format!("2026-03-01/PT{hours}H"), memory).unwrap());
        for (hour, (tight, roomy)) in tight.iter().zip(&roomy).enumerate() {
            let sum: i64 = (hour as i64..14_000).step_by(hours).sum();
            assert_eq!((tight.files.len(), tight.figures.sums["price_e2"], tight.digest), (1, 100 * sum, roomy.digest));
        }
    }
}
