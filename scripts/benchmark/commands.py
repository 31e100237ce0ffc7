"""Times every command on TPC-H's lineitem, changing one of source, format, mode and engine at a time."""

import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass

from duckdb_extensions import import_extension

import mariadb
import peer
import services
from runs import Run, duckdb_seconds, print_table, segmill
from workloads import WORKLOADS

ROWS_PER_SCALE = 6_000_000
YEARS = "1992/1999"
COLUMNS = {
    "l_orderkey l_partkey l_suppkey l_linenumber": ("long", "BIGINT"),
    "l_quantity l_extendedprice l_discount l_tax": ("decimal(15,2)", "DECIMAL(15,2)"),
    "l_returnflag l_linestatus": ("string", "VARCHAR(1)"),
    "l_shipdate l_commitdate l_receiptdate": ("date", "DATE"),
    "l_shipinstruct l_shipmode l_comment": ("string", "VARCHAR(44)"),
}
TYPES = {name: types for names, types in COLUMNS.items() for name in names.split()}
KEY = 'key = ["l_orderkey", "l_linenumber"]\n'


@dataclass
class Variant:
    name: str
    source: dict[str, str]
    settings: str = 'engine = "direct"\n'
    peer: str | None = None
    """What DuckDB selects from, to read the same source."""

    def job(self, datasource: str) -> str:
        source = "".join(f'{key} = "{value}"\n' for key, value in self.source.items())
        columns = "".join(f'{name} = "{pinned}"\n' for name, (pinned, _) in TYPES.items())
        head = f'datasource = "{datasource}"\ntime = "l_shipdate"\ngranularity = "year"\n'
        return f"{head}{self.settings}[source]\n{source}[columns]\n{columns}"


def make_sources(rows: int, folder: str) -> None:
    """Every source gets the same rows."""
    scale = f"--scale-factor={1.01 * max(rows / ROWS_PER_SCALE, 0.01)}"
    subprocess.run(["tpchgen-cli", "parquet", scale, "--tables=lineitem", "--quiet", "-o", folder], check=True)
    table = "DROP TABLE IF EXISTS lineitem; CREATE TABLE lineitem ({})".format(
        ", ".join(f"{name} {declared} NOT NULL" for name, (_, declared) in TYPES.items())
    )
    import_extension("sqlite_scanner")
    with peer.connect() as db:
        db.sql(f"CREATE TABLE lineitem AS FROM '{folder}/lineitem.parquet' LIMIT {rows}")
        for name in ["rows.parquet", "rows.csv", "rows.csv.gz", "rows.json"]:
            db.sql(f"COPY lineitem TO '{folder}/{name}'")
        db.sql(f"ATTACH '{folder}/rows.db' AS lite (TYPE sqlite); CREATE TABLE lite.lineitem AS FROM lineitem")
    services.psql(f"{table};\n\\copy lineitem FROM '{folder}/rows.csv' CSV HEADER\nVACUUM ANALYZE lineitem", rows)
    fields = "FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '\"' IGNORE 1 LINES"
    mariadb.execute(f"{table}; LOAD DATA LOCAL INFILE '{folder}/rows.csv' INTO TABLE lineitem {fields}")


def variants(folder: str) -> list[Variant]:
    shop, mine, lite = ({"database": name, "table": "lineitem"} for name in ["shop", "my", "lite"])
    files = {"Parquet": "rows.parquet", "CSV": "rows.csv", "Gzipped CSV": "rows.csv.gz", "JSON": "rows.json"}
    return [
        Variant("PostgreSQL", shop, peer="pg.lineitem"),
        Variant("MariaDB", mine),
        Variant("SQLite", lite, peer=f"sqlite_scan('{folder}/rows.db', 'lineitem')"),
        *(Variant(name, {"files": f"{folder}/{file}"}, peer=f"'{folder}/{file}'") for name, file in files.items()),
        Variant("Staged as JSON", shop, 'engine = "direct"\nformat = "json"\n'),
        Variant("Staged as gzipped JSON", shop, 'engine = "direct"\nformat = "json"\ncompression = "gzip"\n'),
        Variant("Snapshot", shop, f'engine = "direct"\nmode = "snapshot"\n{KEY}'),
        Variant("Upsert", shop, f'engine = "direct"\nmode = "upsert"\n{KEY}'),
        Variant("Indexer", shop, ""),
        Variant("PostgreSQL target", shop, '[target]\ndatabase = "shop"\n'),
    ]


def time_commands(variant: Variant, rows: int, folder: str) -> dict[str, Run]:
    """In an order in which each has its full work to do."""
    datasource, runs = f"tpch_{time.time_ns()}", {}
    others = f'[databases.my]\nurl = "{mariadb.URL}"\n[databases.lite]\nurl = "sqlite:{folder}/rows.db"'
    config, years = services.CONFIG + others, ["--interval", YEARS]
    is_whole, is_upsert = "mode" in variant.settings, "upsert" in variant.settings

    def run(name: str, *flags: str, outcome: str | None = None, config: str = config) -> None:
        verb = name.split()[0]
        runs[name] = segmill([verb, *["job.toml"] * (verb != "init"), *flags], variant.job(datasource), config)
        chunks = runs[name].report.get("chunks", [])
        if outcome and sum(chunk["rows"] for chunk in chunks if chunk["outcome"] == outcome) != rows:
            raise RuntimeError(f"{variant.name}: {name} was to leave {rows} rows {outcome}: {chunks}")

    run("init", *(f"--{key}={value}" for key, value in variant.source.items()), "--time=l_shipdate")
    run("check")
    run("ingest", *([] if is_whole else years), outcome="loaded")
    run("ingest again", *([] if is_whole else years))
    run("status")
    run("history", *years)
    run("verify", outcome="agrees")
    run("diff", *years)
    run("adopt", outcome="adopted", config=config.replace("stage/segmill", "stage/adopted"))
    run("delete", *years)
    run("rollback", *([] if is_upsert else years), outcome="loaded")
    if not is_upsert:
        run("cluster", *years, "--dimensions=l_shipmode", "--metrics=l_extendedprice", "--tolerances=0")
    if not is_whole:
        run("delete", *years)
        run("stage", *years, "--run=timed", outcome="staged")
        run("publish", *years, "--run=timed", outcome="loaded")
        run("backfill", *years, outcome="loaded", config=config.replace("stage/segmill", "stage/backfilled"))
    run("gc")
    if "target" not in variant.settings:
        services.drop(datasource, YEARS)
    return runs


def small_hour() -> None:
    """Publishing and verifying are Druid's time, but for segmill's own CPU, of which the whole run's is shown."""
    services.psql(WORKLOADS["quotes"].script, 1000)
    lines = []
    for engine in ["indexer", "direct"]:
        job = WORKLOADS["quotes"].job(f"small_{time.time_ns()}")
        arguments = ["ingest", "job.toml", "--interval", services.HOUR, "--force", "--engine", engine]
        runs = [segmill(arguments, job, services.CONFIG) for _ in range(7)]
        waits = [run.report["seconds"]["publishing"] + run.report["seconds"]["verifying"] for run in runs]
        own = [run.seconds - wait for run, wait in zip(runs, waits, strict=True)]
        lines.append([engine, *(f"{statistics.median(t):.2f} s" for t in (waits, own, [r.cpu or 0 for r in runs]))])
    print_table(["1,000 rows", "Waiting for Druid", "The rest", "Own CPU"], lines)


def measure(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_sources(rows, folder)
        cases = list(variants(folder))
        timed = [time_commands(variant, rows, folder) for variant in cases]
        lines = []
        for variant, runs in zip(cases, timed, strict=True):
            copy = f"COPY (FROM {variant.peer}) TO '{folder}/peer.parquet'"
            theirs = f"{duckdb_seconds(copy):.2f}" if variant.peer else ""
            ours = [f"{runs[name].seconds:.2f}" if name in runs else "" for name in timed[0]]
            lines.append([variant.name, *ours, theirs, f"{runs['ingest'].cpu:.2f}"])
    print_table([f"{rows:,} rows, in seconds", *timed[0], "DuckDB to Parquet", "Own CPU of ingest"], lines)


def run_all(rows: int) -> None:
    small_hour()
    measure(1000)
    measure(rows // 10)
