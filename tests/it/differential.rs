//! The same generated rows, loaded by each engine, must give the same answers to every kind of query.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{HOUR_MILLIS, Scene, druid, files_under, is_druid27, stack, url};

const SEED: u64 = 20_260_301;

const AWKWARD: [&str; 14] = [
    "",
    " ",
    "a",
    "A",
    "ab",
    "a\0b",
    "null",
    "é",
    "\u{d7ff}",
    "\u{e000}",
    "\u{ff21}",
    "\u{ff21}x",
    "\u{1f600}",
    "\u{10ffff}",
];

/// Makes the value of a row, given its number in its hour.
type Generator = Box<dyn Fn(&mut Rng, usize) -> Value>;

struct Column {
    name: String,
    kind: &'static str,
    value: Generator,
}

fn column(name: &str, kind: &'static str, value: impl Fn(&mut Rng, usize) -> Value + 'static) -> Column {
    Column { name: name.to_owned(), kind, value: Box::new(value) }
}

fn nullable(Column { name, kind, value }: Column) -> Column {
    column(&name, kind, move |random, row| if random.u8(..5) == 0 { Value::Null } else { value(random, row) })
}

fn packed(bits: u32) -> Column {
    // Both ends of the range are there, so the column needs exactly this width.
    let (least, most) = (-7, (1i64 << bits) - 8);
    column(&format!("bits{bits}"), "long", move |random, row| {
        json!([least, most].get(row).copied().unwrap_or(random.i64(least..=most)))
    })
}

fn every_encoding() -> Vec<Column> {
    let doubles = [0.0, -0.0, f64::MAX, f64::MIN_POSITIVE, 5e-324, -1.5, 0.1];
    let mut columns: Vec<Column> = [1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48, 56].map(packed).into();
    columns.extend([
        column("constant", "long", |_, _| json!(42)),
        column("table256", "long", |_, row| json!((row % 256) as i64 * 1_000_003)),
        column("table257", "long", |_, row| json!((row % 257) as i64 * 1_000_003)),
        nullable(column("extremes", "long", |random, _| json!([i64::MIN, i64::MAX, -1][random.usize(..3)]))),
        nullable(column("plain", "long", |random, _| json!(random.i64(..)))),
        nullable(column("late", "long", |_, row| json!(HOUR_MILLIS + row as i64))),
        column("noise", "double", |random, _| json!(random.f64() * 1e6)),
        nullable(column("edges", "double", move |random, _| json!(doubles[random.usize(..doubles.len())]))),
        column("unique", "string", |_, row| json!(format!("{}", row.reverse_bits() >> 40))),
        nullable(column("awkward", "string", |random, _| json!(AWKWARD[random.usize(..AWKWARD.len())]))),
        nullable(column("mixed", "string", |random, _| {
            json!((0..3).map(|_| AWKWARD[random.usize(..AWKWARD.len())]).collect::<String>())
        })),
        column("runs", "string", |_, row| {
            if row / 5000 % 3 == 1 { Value::Null } else { json!(format!("a long run, number {}", row / 15000)) }
        }),
        nullable(column("unindexed", "string", |random, _| json!(format!("u{}", random.u32(..500))))),
        column("no_long", "long", |_, _| Value::Null),
        column("no_double", "double", |_, _| Value::Null),
        column("no_string", "string", |_, _| Value::Null),
    ]);
    columns
}

struct Table {
    scene: Scene,
    columns: Vec<Column>,
    /// `__time`, `id`, then the columns; in order of `id`.
    rows: Vec<Vec<Value>>,
    interval: String,
}

impl Table {
    /// One hour for each size.
    fn generate(columns: Vec<Column>, sizes: &[usize]) -> Self {
        let pin = |Column { name, kind, .. }: &Column| {
            format!("{name} = {{ type = '{kind}', index = {} }}\n", name != "unindexed")
        };
        let scene = Scene::new(&format!(
            "datasource = '{{name}}'\ntime = 'at'\n[source]\ndatabase = 'lite'\ntable = 'generated'\n\
             [columns]\nat = {{ type = 'timestamp', format = 'epoch_ms' }}\nid = 'long'\n{}",
            columns.iter().map(pin).collect::<String>()
        ));
        let (mut random, mut rows) = (Rng::with_seed(SEED), Vec::new());
        for (hour, &size) in sizes.iter().enumerate() {
            for row in 0..size {
                let time = HOUR_MILLIS + (hour * 3_600_000 + row * 3_600_000 / size / 20 * 20) as i64;
                let values = columns.iter().map(|column| (column.value)(&mut random, row));
                rows.push([json!(time), json!(rows.len())].into_iter().chain(values).collect::<Vec<_>>());
            }
        }

        let database = scene.database();
        let names: String = columns.iter().map(|column| format!(", \"{}\"", column.name)).collect();
        database.execute_batch(&format!("BEGIN; CREATE TABLE generated (at, id{names})")).unwrap();
        let mut insert =
            database.prepare(&format!("INSERT INTO generated VALUES (?, ?{})", ", ?".repeat(columns.len()))).unwrap();
        let mut shuffled: Vec<&Vec<Value>> = rows.iter().collect();
        random.shuffle(&mut shuffled);
        for row in shuffled {
            insert.execute(rusqlite::params_from_iter(row.iter().map(to_sqlite))).unwrap();
        }
        database.execute_batch("COMMIT").unwrap();
        Self { scene, columns, rows, interval: format!("2026-03-01T10/PT{}H", sizes.len()) }
    }

    /// Gives the datasource.
    fn load(&mut self, engine: &str, flags: &[&str]) -> String {
        self.scene.name += engine;
        let outcomes = self.scene.ingest(&self.interval, &[&["--engine", engine], flags].concat()).each("outcome");
        assert!(outcomes.iter().all(|outcome| outcome == "loaded"));
        self.scene.name.clone()
    }

    #[track_caller]
    fn assert_rows(&self, mut rows: Vec<Vec<Value>>) {
        rows.sort_by_key(|row| row[1].as_u64());
        assert_eq!(rows.len(), self.rows.len());
        rows.iter().zip(&self.rows).for_each(|(found, generated)| assert_eq!(found, generated));
    }

    fn compare_engines(mut self, direct_flags: &[&str]) {
        let (theirs, ours) = (self.load("indexer", &[]), self.load("direct", direct_flags));
        let names: Vec<&str> =
            ["__time", "id"].into_iter().chain(self.columns.iter().map(|column| column.name.as_str())).collect();
        self.assert_rows(druid::scan(&theirs, &names));
        self.assert_rows(druid::scan(&ours, &names));

        let mut answered = 0;
        for mut query in self.queries() {
            // `true` falls back without a word, so it is forced wherever Druid can.
            let can_vectorize = query["queryType"] == "timeseries"
                && query["descending"] != true
                && !["expression", "columnComparison"].iter().any(|kind| query.to_string().contains(kind));
            for vectorize in ["false", if can_vectorize { "force" } else { "true" }] {
                query["context"] = json!({"vectorize": vectorize, "skipEmptyBuckets": true});
                let expected = druid::query(&theirs, query.clone());
                assert!(druid::query(&ours, query.clone()) == expected, "seed {SEED}: {query}");
                answered += usize::from(!expected.is_empty());
            }
        }
        assert!(answered > 10 * self.columns.len(), "too few queries matched any row");
    }

    fn queries(&self) -> Vec<Value> {
        let mut random = Rng::with_seed(SEED);
        let tally = json!([{"type": "count", "name": "rows"}, {"type": "longSum", "name": "ids", "fieldName": "id"}]);
        let by_hour = |filter: Value| json!({"queryType": "timeseries", "granularity": "hour", "filter": filter, "aggregations": tally});
        let (mut queries, mut all_filters) = (vec![json!({"queryType": "timeBoundary"})], Vec::new());
        for (position, column) in self.columns.iter().enumerate() {
            let samples = [(); 3].map(|()| self.rows[random.usize(..self.rows.len())][position + 2].clone());
            all_filters.extend(filters(column, samples));
            let dimension =
                json!({"type": "default", "dimension": column.name, "outputName": "key", "outputType": column.kind});
            // A sample of rows from every block keeps the answer small.
            let sample = json!({"type": "expression", "expression": "id % 97 == 0"});
            queries.push(json!({"queryType": "groupBy", "granularity": "all", "dimensions": [dimension], "filter": sample, "aggregations": tally}));
            queries.push(match column.kind {
                "string" => json!({"queryType": "topN", "granularity": "hour", "dimension": column.name, "threshold": 30,
                                   "metric": {"type": "dimension", "ordering": "lexicographic"}, "aggregations": tally}),
                kind => {
                    let of = |name: &str| json!({"type": format!("{kind}{name}"), "name": name, "fieldName": column.name});
                    json!({"queryType": "timeseries", "granularity": "fifteen_minute", "aggregations": [of("Min"), of("Max")]})
                }
            });
        }
        let span = self.rows.last().unwrap()[0].as_i64().unwrap() - HOUR_MILLIS;
        for _ in 0..20 {
            let mut pick = || all_filters[random.usize(..all_filters.len())].clone();
            let either = json!({"type": "or", "fields": [pick(), {"type": "not", "field": pick()}]});
            queries.push(by_hour(json!({"type": "and", "fields": [pick(), either]})));

            let start = HOUR_MILLIS + random.i64(0..span);
            let range = segmill::interval::Interval { start, end: start + random.i64(1..5_000_000) };
            queries.push(by_hour(json!({"type": "interval", "dimension": "__time", "intervals": [range]})));
            queries.push(json!({"queryType": "timeseries", "granularity": "minute", "intervals": [range], "descending": random.bool(), "aggregations": tally}));
        }
        queries.extend(all_filters.into_iter().map(by_hour));
        queries
    }
}

/// Filters of every kind on one column, built from values that it has.
fn filters(Column { name, kind, .. }: &Column, samples: [Value; 3]) -> Vec<Value> {
    let text = |value: &Value| value.as_str().map(str::to_owned).or_else(|| value.as_number().map(ToString::to_string));
    let [a, b, c] = samples.each_ref().map(text);
    let (low, high) = (b.clone().unwrap_or("0".to_owned()), c.clone().unwrap_or("9".to_owned()));
    let ordering = if *kind == "string" { "lexicographic" } else { "numeric" };
    let mut filters = vec![
        json!({"type": "selector", "dimension": name, "value": a}),
        json!({"type": "selector", "dimension": name, "value": null}),
        json!({"type": "in", "dimension": name, "values": [a, b, c]}),
        json!({"type": "bound", "dimension": name, "lower": low, "lowerStrict": true, "ordering": ordering}),
        json!({"type": "bound", "dimension": name, "upper": high, "ordering": ordering}),
    ];
    if *kind == "string" {
        filters.extend(AWKWARD.iter().filter(|_| name == "awkward").flat_map(|value| {
            [
                json!({"type": "selector", "dimension": name, "value": value}),
                json!({"type": "bound", "dimension": name, "lower": value}),
            ]
        }));
        filters.extend([
            json!({"type": "like", "dimension": name, "pattern": format!("{}%", low.chars().take(2).collect::<String>())}),
            json!({"type": "regex", "dimension": name, "pattern": "[a1]$"}),
            json!({"type": "search", "dimension": name, "query": {"type": "insensitive_contains", "value": "A"}}),
            json!({"type": "expression", "expression": format!("strlen(\"{name}\") > 2")}),
            json!({"type": "columnComparison", "dimensions": [name, "id"]}),
        ]);
    }
    if !is_druid27() {
        filters.push(json!({"type": "null", "column": name}));
        if let Some(value) = samples.iter().find(|value| !value.is_null()) {
            let kind = kind.to_uppercase();
            filters.push(json!({"type": "equals", "column": name, "matchValueType": kind, "matchValue": value}));
            filters.push(json!({"type": "range", "column": name, "matchValueType": kind, "lower": value}));
        }
    }
    filters
}

fn to_sqlite(value: &Value) -> rusqlite::types::Value {
    match value {
        Value::String(text) => text.clone().into(),
        Value::Number(number) if number.is_f64() => number.as_f64().into(),
        other => other.as_i64().into(),
    }
}

#[test]
#[ignore = "needs scripts/stack"]
fn every_encoding_answers_as_druids_own() {
    Table::generate(every_encoding(), &[1, 256, 257, 4097, 8192, 8193, 16_384, 32_769]).compare_engines(&[]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn the_largest_blocks_and_dictionaries_answer_as_druids_own() {
    let wanted = ["bits1", "bits2", "bits4", "unique", "awkward", "runs"];
    let columns = every_encoding().into_iter().filter(|column| wanted.contains(&column.name.as_str())).collect();
    Table::generate(columns, &[65_536, 65_537, 262_145]).compare_engines(&[]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn a_chunk_of_many_segments_answers_as_one() {
    let columns = every_encoding().into_iter().filter(|column| column.kind == "string").collect();
    Table::generate(columns, &[90_000, 70_000]).compare_engines(&["--memory", "32MiB"]);
}

#[test]
#[ignore = "needs scripts/stack"]
fn druid_37_reads_every_encoding() {
    let mut table = Table::generate(every_encoding(), &[1, 257, 17_000]);
    // The Historical reads any local path. Only the check that it is Druid's own deep storage stands in the way.
    let login = table.scene.druid.lines().filter(|line| line.starts_with("username") || line.starts_with("password"));
    table.scene.druid =
        format!("url = '{}'\ndeep_storage = 'deep'\n{}", url(18888), login.collect::<Vec<_>>().join("\n"));
    let hide = |seen: &crate::support::proxy::Seen| match seen.has("/status/properties") {
        true => crate::support::proxy::Fault::Refuse(403),
        false => crate::support::proxy::Fault::None,
    };
    let _proxy = crate::support::proxy::Proxy::before_druid(&mut table.scene, hide);
    table.load("direct", &[]);
    let zips = files_under(&table.scene.path("deep"));
    let printed =
        stack(&["read37"].into_iter().chain(zips.iter().map(|zip| zip.to_str().unwrap())).collect::<Vec<_>>());
    table.assert_rows(
        printed.lines().filter(|line| line.starts_with('[')).map(|line| serde_json::from_str(line).unwrap()).collect(),
    );
}
