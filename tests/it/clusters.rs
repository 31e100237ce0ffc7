//! `[cluster]`: joined to its mapping in Druid, the rows must give back the source.

use std::collections::HashMap;

use crate::support::proxy::{Fault, Proxy};
use crate::support::{HOUR, Scene, druid, lines};

const SOURCE: &str = "SELECT (1000 * extract(epoch FROM listed_at))::bigint, sku, store_id, channel, (100 * list_price)::bigint FROM price_list";

fn price_list(skus: &str, noise: &str) -> Scene {
    let scene = Scene::sample("price_list").with_postgres();
    scene.pg_sample("price_list.sql", &[(":skus", skus), (":noise", noise)]);
    scene
}

/// Druid joins with the right side in memory, so that is the mapping.
fn joined(scene: &Scene) -> Vec<String> {
    lines(druid::sql(&format!(
        "SELECT TIMESTAMP_TO_MILLIS(p.__time), p.sku, g.store_id, g.channel, p.list_price_e2
         FROM {0} p JOIN (SELECT group_key, store_id, channel FROM {0}_groups) g ON p.group_key = g.group_key",
        scene.name
    )))
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_join_gives_back_three_differing_hours() {
    let scene = price_list("25", "0");
    let first = scene.ingest(HOUR, &["--engine", "direct", "--memory", "32MiB"]).ends(&["loaded"]);
    assert_eq!((&first.json["cluster"]["groups"], first.each("rows")), (&24.into(), vec!["600".to_owned()]));
    // At 11:00 one store has a price of its own, and another lacks a row. At 12:00 nulls appear, and other stores agree.
    scene.pg(
        "INSERT INTO price_list SELECT listed_at + interval '1 hour', sku, store_id, channel,
                list_price + (store_id = 7 AND sku = 'SKU-0000003')::int FROM price_list WHERE (store_id, sku) <> (9, 'SKU-0000001');
         INSERT INTO price_list SELECT listed_at + interval '2 hours', sku, nullif(store_id, 5), nullif(channel, 'app'),
                nullif(store_id % 3, 1) FROM price_list WHERE listed_at = '2026-03-01 10:00'",
    );
    let all = scene.ingest("2026-03-01T10/PT3H", &[]).ends(&["unchanged", "loaded", "loaded"]);
    assert_eq!(all.each("rows"), ["600", &(600 + 3 * 25 + 3 * 24).to_string(), "75"]);
    assert!(joined(&scene) == lines(scene.pg(SOURCE)));
    let weighted =
        druid::sql(&format!("SELECT SUM(list_price_e2 * member_count), SUM(member_count) FROM {}", scene.name));
    assert_eq!(lines(weighted), lines(scene.pg("SELECT (100 * sum(list_price))::bigint, count(*) FROM price_list")));
}

#[test]
#[ignore = "needs scripts/stack"]
fn with_a_tolerance_every_value_is_within_it() {
    let mut scene = price_list("100", "0.002");
    let trials = scene.run("cluster", &["--interval", HOUR, "--tolerances", "0,0.005"]).json["trials"].take();
    assert_eq!(trials.as_array().unwrap().len(), 3 * 2);
    assert_eq!(
        (&trials[0]["dimensions"], &trials[0]["tolerance"]),
        (&serde_json::json!(["store_id", "channel"]), &0.005.into())
    );

    scene.job += "tolerance = 0.005";
    let summary = scene.ingest(HOUR, &["--engine", "direct"]).ends(&["loaded"]).json["cluster"].take();
    assert!(summary["groups"].as_u64().unwrap() <= 30 && summary["rows_out"] == trials[0]["rows_out"], "{summary}");
    let prices = |rows: Vec<String>| -> HashMap<String, f64> {
        rows.iter()
            .map(|row| row.rsplit_once('|').unwrap())
            .map(|(key, price)| (key.to_owned(), price.parse().unwrap()))
            .collect()
    };
    let (served, source) = (prices(joined(&scene)), prices(lines(scene.pg(SOURCE))));
    assert_eq!((served.len(), source.len()), (80_000, 80_000));
    let worst = source.iter().map(|(key, own)| (served[key] - own).abs() / own).fold(0.0, f64::max);
    assert!(worst > 0.0 && worst <= 0.005);
    assert_eq!(summary["worst_error"], worst);
}

#[test]
#[ignore = "needs scripts/stack"]
fn no_row_is_published_before_its_mapping_or_twice_for_one_member() {
    let mut scene = price_list("2", "0");
    let refuse = |seen: &crate::support::proxy::Seen| {
        if seen.has("_groups") && seen.has("noop") { Fault::Refuse(403) } else { Fault::None }
    };
    let proxy = Proxy::before_druid(&mut scene, refuse);
    scene.ingest(HOUR, &["--engine", "direct"]).fails(2, &["_groups", "Nothing was published"]);
    assert!(druid::segments(&scene.name).is_empty());
    proxy.remove_from(&mut scene);

    scene.pg("INSERT INTO price_list VALUES ('2026-03-01 10:00', 'SKU-0000002', 17, 'web', 1.23)");
    scene
        .ingest(HOUR, &[])
        .fails(3, &["one member and one item", "store_id = 17, channel = \"web\"", "SKU-0000002", "list_price = 1.23"]);
}
