"""Benchmarks of shaping: groups against DuckDB, and clusters and an unchanged snapshot against a plain stage."""

import sys
import tempfile
import time

import peer
import services
from runs import Run, duckdb_seconds, ingest, print_table
from workloads import ROOT, WORKLOADS

HOUR = ["--interval", services.HOUR]
GROUPINGS = {"few groups": ["region", "member_tier"], "many groups": ["sku", "member_tier"]}
METRICS = {
    "quotes": "count(*)",
    "revenue": "sum(list_price * quantity)",
    "cheapest": "min(list_price)",
    "mean_price": "avg(list_price)",
}


def fresh(job: str, name: str) -> tuple[str, str]:
    datasource = f"{name}_{time.time_ns()}"
    return datasource, job.replace(f'datasource = "{name}"', f'datasource = "{datasource}"')


def best_stage(job: str, flags: list[str], repeats: int) -> Run:
    """After the first load, a run stages everything again, finds it unchanged, and leaves Druid idle."""
    ingest(job, [*flags, "--engine", "direct"], None)
    return min((ingest(job, flags, None) for _ in range(repeats + 1)), key=lambda run: run.staging)


def group_job(datasource: str, by: list[str]) -> str:
    pinned = WORKLOADS["quotes"].columns
    columns = "".join(f'{column} = "{pinned[column]}"\n' for column in ["quoted_at", *by, "list_price", "quantity"])
    metrics = "".join(f'{metric} = "{sql}"\n' for metric, sql in METRICS.items())
    head = f'datasource = "{datasource}"\ntime = "quoted_at"\n[source]\ndatabase = "shop"\ntable = "quotes"\n'
    return f"{head}[columns]\n{columns}[group]\nby = {by}\n[group.metrics]\n{metrics}"


def groups(repeats: int) -> None:
    """Both write Parquet to a folder."""
    table = []
    for name, by in GROUPINGS.items():
        datasource, job = fresh(group_job("groups", by), "groups")
        start, end = services.HOUR.split("/")
        query = f"""
            SELECT epoch_ms(quoted_at) // 3600000, {", ".join([*by, *METRICS.values()])} FROM pg.quotes
            WHERE quoted_at >= '{start}' AND quoted_at < '{end}' GROUP BY ALL"""
        with tempfile.TemporaryDirectory() as folder:
            config, runs, theirs = services.folder_config(f"{folder}/store"), [], []
            ingest(job, [*HOUR, "--engine", "direct"], None, config)
            for _ in range(repeats + 1):
                theirs.append(duckdb_seconds(f"COPY ({query}) TO '{folder}/groups.parquet'"))
                runs.append(ingest(job, HOUR, None, config))
        ours = min(runs, key=lambda run: run.staging)
        ratio = min(theirs) / ours.staging
        table.append([name, f"{min(theirs):.2f} s", f"{ours.staging:.2f} s", f"{ratio:.2f}×", *ours.usage()])
        services.drop(datasource)
    print_table(["Grouping", "DuckDB", "segmill", "Against DuckDB", "Own CPU", "Peak memory"], table)


def clusters(rows: int, repeats: int) -> None:
    clustered = (ROOT / "specs/price_list.toml").read_text()
    script = (ROOT / "sample-data/price_list.sql").read_text().replace(":skus", str(rows // 800))
    table, plain = [], 0.0
    for name, noise, job in [
        ("Plain", 0, clustered.split("[cluster]")[0]),
        ("Lossless", 0, clustered),
        ("Noise 0.002, tolerance 0.005", 0.002, f"{clustered}tolerance = 0.005"),
    ]:
        services.psql(script.replace(":noise", str(noise)), rows)
        datasource, job = fresh(job, "price_list")
        run = best_stage(job, HOUR, repeats)
        plain = plain or run.staging
        summary = run.report.get("cluster", {"rows_out": rows, "groups": "", "worst_error": 0})
        shown = [f"{summary['rows_out']:,}", str(summary["groups"]), f"{summary['worst_error']:.2%}"]
        table.append([name, *shown, f"{run.staging:.1f} s", f"{run.staging / plain:.1f}×", *run.usage()])
        if name == "Lossless":
            check_join(datasource)
        services.drop(datasource)
    header = ["Price list", "Rows", "Groups", "Worst error", "Staged", "Of plain", "Own CPU", "Peak memory"]
    print_table(header, table)


def check_join(datasource: str) -> None:
    """Compares every row of the source with Druid's join, a store at a time."""
    join = f"""
        SELECT p.sku, g.channel, p.list_price_e2 FROM {datasource} p
        JOIN (SELECT group_key, channel FROM {datasource}_groups WHERE store_id = ?) g ON p.group_key = g.group_key"""
    with peer.connect() as db:
        db.sql("CREATE TABLE source AS FROM pg.price_list ORDER BY store_id")
        for (store,) in db.sql("SELECT DISTINCT store_id FROM source").fetchall():
            source = db.sql(f"SELECT sku, channel, (list_price * 100)::bigint FROM source WHERE store_id = {store}")
            if sorted(map(tuple, services.sql(join.replace("?", str(store))))) != sorted(source.fetchall()):
                sys.exit(f"the join does not give back store {store}")


def snapshot(repeats: int) -> None:
    datasource = f"snapshot_{time.time_ns()}"
    job = WORKLOADS["quotes"].job(datasource)
    plain = best_stage(job, HOUR, repeats)
    runs = [ingest(f'mode = "snapshot"\nengine = "direct"\n{job}', [], None) for _ in range(repeats + 1)]
    best = min(runs, key=lambda run: run.seconds)
    row = [f"{plain.staging:.1f} s", f"{best.seconds:.1f} s", f"{best.seconds / plain.staging:.2f}×", *best.usage()]
    print_table(["Plain read and stage", "Unchanged snapshot, in all", "Of plain", "Own CPU", "Peak memory"], [row])
    services.drop(datasource)


def run_all(rows: int, repeats: int) -> None:
    """The quotes table must hold `rows` rows."""
    groups(repeats)
    snapshot(repeats)
    clusters(rows, repeats)
