//! The examples of the README, the manual and `--help`. The runbook's are in `repairs.rs`.

use std::fs;

use crate::support::{HOUR, Scene, druid, files_under, lines, postgres_url, sample_data};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The fenced blocks of one language in a page.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(&format!("{language}\n"))).map(str::to_owned).collect()
}

fn quotes() -> Scene {
    let mut scene = Scene::sample("quotes").with_postgres();
    scene.pg_sample("quotes.sql", &[(":rows", "300")]);
    scene.pg("ALTER TABLE quotes ADD weight numeric(9,3), ADD price numeric(12,2) DEFAULT 2");
    scene.job = format!("engine = 'direct'\n{}", scene.job);
    scene
}

#[test]
#[ignore = "needs scripts/stack"]
fn each_piece_of_a_job_loads_as_part_of_the_sample_job() {
    let pages =
        files_under(format!("{ROOT}/docs").as_ref()).into_iter().filter(|path| path.extension().unwrap() == "md");
    let pieces: Vec<String> =
        pages.flat_map(|path| blocks(path.strip_prefix(ROOT).unwrap().to_str().unwrap(), "toml")).collect();
    assert!(pieces.len() >= 10);
    for piece in pieces {
        let mut scene = quotes();
        let example: toml::Table = piece.replace("\"shop\"", "'pg'").replace("\"warehouse\"", "'pg'").parse().unwrap();
        if example.contains_key("transform") {
            let tested = fs::read_to_string(format!("{ROOT}/specs/gross_prices.toml")).unwrap();
            assert!(piece.lines().all(|line| tested.contains(line)), "{piece}");
        } else if piece.contains("url =") {
            connects(&scene, example);
        } else {
            let mut job: toml::Table = scene.job.parse().unwrap();
            let header = job["columns"].as_table().unwrap().keys().cloned().collect::<Vec<_>>().join(",");
            scene.write("exports/a.csv", format!("{header}\n2026-03-01 10:00,1,,,,,,,,,,"));
            job.extend(example.into_iter().filter(|(key, _)| key != "datasource"));
            if job.contains_key("target") {
                job.remove("engine");
            }
            scene.job = job.to_string();
            assert_eq!(scene.ingest(HOUR, &[]).each("outcome"), ["loaded"], "{piece}");
        }
    }
}

/// A dry run reads all the connections, and uses only the source's.
fn connects(scene: &Scene, example: toml::Table) {
    let mut command = scene.command("ingest", &["--interval", HOUR, "--dry-run", "--engine", "indexer"]);
    let mut config: toml::Table = fs::read_to_string(scene.path("segmill.toml")).unwrap().parse().unwrap();
    let mut job = fs::read_to_string(scene.path("job.toml")).unwrap();
    if example.contains_key("databases") {
        job = job.replace("\"pg\"", "'shop'");
    }
    job.extend(example.contains_key("superset").then_some("[superset]"));
    config.extend(example);
    scene.write("segmill.toml", config.to_string());
    scene.write("job.toml", job);
    let shop = format!("{}?options=-csearch_path%3D{}", postgres_url(), scene.name);
    let output =
        command.envs([("SHOP_URL", &*shop), ("DRUID_PASSWORD", "x"), ("SUPERSET_PASSWORD", "x")]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_query_with_bounds_and_the_commands_for_shards_load() {
    let mut scene = quotes();
    let commands = blocks("docs/service.md", "sh").concat();
    for line in commands.lines() {
        for shard in ["1/3", "2/3", "3/3"].iter().take(if line.contains("1/3") { 3 } else { 1 }) {
            let line = line.split('#').next().unwrap().replace("1/3", shard);
            let words: Vec<&str> = line.split_whitespace().collect();
            assert_eq!(scene.run(words[1], &words[3..]).code, Some(0), "{line}");
        }
    }
    assert_eq!(druid::scan(&scene.name, &["sku"]).len(), 300);

    scene.write("hourly.sql", blocks("docs/jobs.md", "sql").concat());
    scene.job = "datasource = '{name}_hourly'\ntime = 'hour'\nsource = { database = 'pg', query_file = 'hourly.sql' }
                 columns = { hour = 'timestamp', sku = 'string', price = 'decimal(12,2)' }"
        .to_owned();
    let skus = scene.pg_lines("SELECT count(DISTINCT sku) FROM quotes");
    assert_eq!(scene.ingest(HOUR, &["--engine", "direct"]).each("rows"), skus);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_queries_of_clustered_rows_answer_as_the_source_does() {
    let scene = Scene::sample("price_list").with_postgres();
    scene.pg_sample("price_list.sql", &[(":skus", "3"), (":noise", "0")]);
    scene.ingest(HOUR, &["--engine", "direct"]).ends(&["loaded"]);
    let ask = |sql: &String| {
        druid::sql(
            &sql.replace("FROM price_list", "FROM {name}")
                .replace("JOIN price_list", "JOIN {name}")
                .replace("{name}", &scene.name),
        )
    };
    let [joined, weighted] = &blocks("docs/shaping.md", "sql").iter().map(ask).collect::<Vec<_>>()[..] else {
        panic!()
    };
    let source = "SELECT sku, store_id, channel, (list_price * 100)::int FROM price_list WHERE store_id = 17";
    assert_eq!(lines(joined.iter().map(|row| row[1..].to_vec()).collect()), scene.pg_lines(source));
    let totals = format!("{}|{:.2}", weighted[0][0], weighted[0][1].as_f64().unwrap());
    assert_eq!([totals], *scene.pg_lines("SELECT count(*), sum(list_price) FROM price_list"));
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_readme_shows_real_output() {
    let scene = Scene::sample("prices");
    scene.sqlite(&format!("DROP TABLE prices; {}", sample_data("prices.sql")));
    let shown = blocks("README.md", "console").concat();
    let (command, expected) = shown.split_once('\n').unwrap();
    let command = command.replace("specs/prices.toml", "job.toml");
    let run = || scene.bare(&Vec::from_iter(command.split(' ').skip(2))).output().unwrap().stdout;
    run();
    scene.sqlite("UPDATE prices SET price = price / 100.0 WHERE seen_at LIKE '2026-03-01 10:%'");
    assert_eq!(String::from_utf8(run()).unwrap(), expected);
}

#[test]
fn every_example_of_the_help_is_a_valid_command() {
    let scene = Scene::new("");
    let help = |command: &str| {
        let words: Vec<&str> = command.split(' ').chain(["--help"]).filter(|word| !word.is_empty()).collect();
        String::from_utf8(scene.bare(&words).output().unwrap().stdout).unwrap()
    };
    let listing = help("");
    let commands = listing
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|&command| command != "help") {
        let text = help(&command.replace("superset", "superset sync"));
        let examples: Vec<&str> = text.split_once("Example").expect(command).1.split("segmill ").skip(1).collect();
        for example in examples {
            // The files that it names are not there, so it ends once its arguments are read.
            let words: Vec<&str> = example.split('>').next().unwrap().split_whitespace().collect();
            let stderr = String::from_utf8(scene.bare(&words).output().unwrap().stderr).unwrap();
            assert!(words[0] == command && !stderr.contains("--help"), "{example}: {stderr}");
        }
    }
}
