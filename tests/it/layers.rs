use std::path::Path;

use crate::support::files_under;

/// From the top down. Steps, the third, may not use one another either.
const LAYERS: [&[&str]; 5] = [
    &["cli", "service"],
    &["run"],
    &["ledger", "merge", "shape", "source", "stage", "superset", "target"],
    &["druid", "format", "postgres", "segment", "spill", "store", "transform"],
    &[
        "error", "figures", "interval", "job", "part", "progress", "query", "schema", "stop", "threads", "tls",
        "version", "web",
    ],
];
const STEPS: usize = 2;

#[test]
fn imports_point_down() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module)).expect(module);
    for file in files_under(&source) {
        let module =
            file.strip_prefix(&source).unwrap().iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "main"].contains(&module) {
            continue;
        }
        for path in std::fs::read_to_string(&file).unwrap().split("crate::").skip(1) {
            let used = path.split(|c: char| !c.is_alphanumeric()).next().unwrap();
            let is_allowed =
                layer(used) > layer(module) || used == module || (layer(used) == layer(module) && layer(used) != STEPS);
            assert!(is_allowed, "{} uses {used}", file.display());
        }
    }
}
