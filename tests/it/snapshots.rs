//! `mode = "snapshot"`, and tables with no time.

use crate::support::proxy::{Fault, Proxy};
use crate::support::{ENGINES, HOUR, Scene, druid, lines, sample_data};

#[test]
#[ignore = "needs scripts/stack"]
fn only_chunks_that_differ_are_published_and_vanished_ones_are_cleared() {
    let mut scene = Scene::prices("direct");
    scene.job = format!("mode = 'snapshot'\nkey = 'sku'\n{}", scene.job);
    scene.sqlite("INSERT INTO prices VALUES ('2026-03-01 11:00', 'salt', 1), ('2026-03-01 12:00', 'oil', 2)");
    scene.run("ingest", &[]).ends(&["loaded"; 3]);

    let proxy = Proxy::before_druid(&mut scene, |_| Fault::None);
    scene.run("ingest", &[]).ends(&["unchanged"; 3]);
    assert!(["v1/task", "mark", "Insert"].iter().all(|call| proxy.seen(call).is_empty()));

    scene.sqlite("UPDATE prices SET at = '2026-03-01 10:05' WHERE sku = 'oil'");
    scene.ingest(HOUR, &[]).fails(3, &["two rows have the key sku = \"oil\"", "without --interval"]);
    scene.run("ingest", &[]).fails(3, &["--allow-shrink"]);
    scene.run("ingest", &["--allow-shrink"]).ends(&["loaded", "unchanged", "cleared"]);
    scene.sqlite("UPDATE prices SET price = 9");
    scene.ingest("2026-03-01T11", &[]).ends(&["loaded"]);
    assert_eq!(scene.served_prices(), "tea=450 oil=200 rice=215 milk=109 null=null salt=900");
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_table_with_no_time_is_one_chunk() {
    for engine in ENGINES {
        let mut scene = Scene::sample("stores");
        let run = |scene: &Scene, flags: &[&str]| scene.run("ingest", &[&["--engine", engine], flags].concat());
        run(&scene, &[]).ends(&["loaded"]);
        run(&scene, &[]).ends(&["unchanged"]);
        scene.job = scene.job.replace(&format!("{}/sample-data/", env!("CARGO_MANIFEST_DIR")), "");
        scene.write("stores.csv", sample_data("stores.csv").replace("0.17", "0.16").replace("1,DE", ",DE"));
        run(&scene, &["--interval", "all"]).ends(&["loaded"]);
        let served = lines(druid::scan(&scene.name, &["store_id", "tax_rate_e3"]));
        assert_eq!(served, ["2|81", "3|200", "4|160", "null|190"]);
        scene.write("stores.csv", "store_id,country,tax_rate\n");
        run(&scene, &["--allow-shrink"]).ends(&["cleared"]);
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn one_chunk_may_span_centuries() {
    let mut scene = Scene::prices("direct");
    scene.job = format!("granularity = 'all'\n{}", scene.job);
    scene.sqlite("INSERT INTO prices VALUES ('2400-01-01', 'late', 1), ('1850-01-01', 'early', 2)");
    scene.run("ingest", &[]).ends(&["loaded"]);
    assert_eq!(lines(druid::sql(&format!("SELECT sku FROM {} WHERE __time < '1900-01-01'", scene.name))), ["early"]);
}
