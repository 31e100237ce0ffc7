"""Loads one hour from PostgreSQL into Druid with each contender in turn, and compares their best times."""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import commands
import keys
import mariadb
import peer
import scale
import schedules
import services
import shapes
import tables
from runs import Run, ingest, print_table, settle
from workloads import WORKLOADS, Workload

PEERS = ["plain", "tuned"]
ENGINES = ["indexer", "direct"]
FEATURES = {
    "keys": keys.run_all,
    "shapes": shapes.run_all,
    "schedules": schedules.run_all,
    "mariadb": mariadb.run_all,
    "tables": tables.run_all,
}
SURVEYS = {"scale": scale.run_all, "commands": commands.run_all}
"""These make their own tables, and are too long for every run."""
WARM_UP_SHARE = 0.05
QUERY_ROUNDS = 60


@dataclass
class Result:
    datasource: str
    run: Run
    segment_bytes: int


def load(workload: Workload, contender: str, rows: int) -> Result:
    datasource = f"{workload.table}_{contender}_{time.time_ns()}"
    if contender in PEERS:
        settle()
        run = Run(*peer.load(workload, datasource, rows, tuned=contender == "tuned"))
    else:
        run = ingest(workload.job(datasource), ["--interval", services.HOUR, "--engine", contender], [("loaded", rows)])
    print(f"{workload.table}, {rows:,} rows, {contender}: {run.seconds:.1f} s", file=sys.stderr)
    return Result(datasource, run, services.segment_bytes(datasource))


def race(workload: Workload, contenders: list[str], rows: int, repeats: int) -> dict[str, Result]:
    """Each contender's best run, after a small one that warms Druid up."""
    services.psql(workload.script, int(rows * WARM_UP_SHARE))
    for contender in contenders:
        services.drop(load(workload, contender, int(rows * WARM_UP_SHARE)).datasource)
    services.psql(workload.script, rows)
    best: dict[str, Result] = {}
    for contender in contenders * repeats:
        result = load(workload, contender, rows)
        best[contender], *slower = sorted(
            [result, *filter(None, [best.get(contender)])], key=lambda one: one.run.seconds
        )
        for run in slower:
            services.drop(run.datasource)
    return best


def print_loads(best: dict[str, Result]) -> None:
    peers = [name for name in PEERS if name in best]
    header = ["", "Staged", "In all", *(f"Against {name}" for name in peers), "Own CPU", "Peak memory", "Segments"]
    rows = [
        [name, f"{result.run.staging:.1f} s", f"{result.run.seconds:.1f} s"]
        + [f"{best[other].run.seconds / result.run.seconds:.1f}×" for other in peers]
        + [*result.run.usage(), f"{result.segment_bytes / 1e6:.0f} MB"]
        for name, result in best.items()
    ]
    print_table(header, rows)


def print_queries(workload: Workload, default: str, direct: str) -> None:
    """Medians of alternating runs. The first half only warms the Historical up."""
    rows = []
    for name, query in workload.queries.items():
        if services.sql(query.format(default)) != services.sql(query.format(direct)):
            sys.exit(f"the two datasources answer differently: {query}")
        times: dict[str, list[float]] = {default: [], direct: []}
        for datasource in [default, direct] * QUERY_ROUNDS:
            started = time.monotonic()
            services.sql(query.format(datasource))
            times[datasource].append(time.monotonic() - started)
        theirs, ours = (1000 * statistics.median(taken[QUERY_ROUNDS // 2 :]) for taken in times.values())
        rows.append([name, f"{theirs:.0f} ms", f"{ours:.0f} ms", f"{ours / theirs - 1:+.0%}"])
    print_table(["Query", "Druid's default segments", "Direct engine's", "Change"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="of quotes; the other tables scale with it")
    parser.add_argument("--tables", nargs="+", choices=WORKLOADS, default=["quotes"])
    parser.add_argument("--contenders", nargs="+", choices=PEERS + ENGINES, default=PEERS + ENGINES)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=[*FEATURES, *SURVEYS], help="run one feature's benchmarks, and no race")
    arguments = parser.parse_args()
    if arguments.only in SURVEYS:
        SURVEYS[arguments.only](arguments.rows)
        return
    if arguments.only:
        services.psql(WORKLOADS["quotes"].script, arguments.rows)
        FEATURES[arguments.only](arguments.rows, arguments.repeats)
        return
    for workload in (WORKLOADS[table] for table in arguments.tables):
        rows = int(arguments.rows * workload.share)
        best = race(workload, arguments.contenders, rows, arguments.repeats)
        print(f"{workload.table}: {rows:,} rows of {len(workload.columns)} columns\n")
        print_loads(best)
        if {"plain", "direct"} <= best.keys():
            time.sleep(5)  # SQL learns of a datasource after it is served
            print_queries(workload, best["plain"].datasource, best["direct"].datasource)
        for run in best.values():
            services.drop(run.datasource)
        if workload.table == "quotes" and "tuned" in best:
            for feature in FEATURES.values():
                feature(rows, arguments.repeats)
            keys.one_percent(rows, arguments.repeats, best["tuned"].run.seconds)


if __name__ == "__main__":
    main()
