"""Loads each awkward shape at a size and at ten times that, with the direct engine, and shows time and peak memory."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import keys
import peer
import services
import shapes
from runs import Run, ingest, print_table
from workloads import WORKLOADS, Workload, generated, wide_column

QUOTES = WORKLOADS["quotes"]
MEMORIES = ["2GiB", "512MiB"]
HOUR = ["--interval", services.HOUR]
YEAR = ["--interval", "2025-03-01/P1Y"]


@dataclass
class Case:
    name: str
    job: str
    """Its datasource is `scale`."""
    flags: list[str]
    then: "Case | None" = None
    """A second load, into the same datasource."""


def quotes(rows: int, _folder: str) -> Iterator[Case]:
    services.psql(QUOTES.script, rows)
    changed = ", ".join(QUOTES.columns).replace("list_price", "list_price + 1").replace("updated_at", "'2100-01-01'")
    changes = "DROP TABLE IF EXISTS changes; CREATE UNLOGGED TABLE changes (LIKE quotes)"
    services.psql(f"{changes}; INSERT INTO changes SELECT {changed} FROM quotes WHERE quote_id % 100 = 0", rows)
    yield Case("Plain", QUOTES.job("scale"), HOUR)
    yield Case("With a key", keys.KEYED + QUOTES.job("scale"), HOUR)
    one_percent = Case("Upsert, 1% changed", keys.upsert_job("scale", "changes"), [])
    yield Case("Upsert, first load", keys.upsert_job("scale", "quotes"), [], one_percent)
    yield Case("Groups, nearly one for each row", shapes.group_job("scale", ["sku", "store_id"]), HOUR)
    services.psql("DROP TABLE quotes, changes", 0)


def table(name: str, rows: int, columns: dict[str, tuple[str, str]]) -> Iterator[Case]:
    workload = Workload("shape", 1, *generated("shape", columns), {})
    services.psql(workload.script, rows)
    yield Case(name, workload.job("scale"), HOUR)
    services.psql("DROP TABLE shape", 0)


def wide(rows: int, _folder: str) -> Iterator[Case]:
    # A row must fit in one of PostgreSQL's pages.
    small = ("long", "(# % 1000)::int")
    columns = {f"c{number}": wide_column(number) if number < 200 else small for number in range(999)}
    return table("1,000 columns", rows // 500, columns)


def long_strings(rows: int, _folder: str) -> Iterator[Case]:
    return table("1 MB strings", rows // 50_000, {"body": ("string", "repeat(md5(i::text), 31250)")})


def year(rows: int, folder: str) -> Iterator[Case]:
    at = "TIMESTAMPTZ '2025-03-01 00:00:00+00' + to_seconds((hash(i) % (365 * 86400))::bigint)"
    select = f"SELECT {at} AS at, i AS id, 'sku-' || i % 1000 AS sku FROM range({rows // 10}) t (i)"
    with peer.connect() as db:
        db.sql(f"COPY ({select}) TO '{folder}/year.parquet'")
    head = f'datasource = "scale"\ntime = "at"\n[source]\nfiles = "{folder}/year.parquet"\n'
    yield Case("A year of hours in one file", f'{head}[columns]\nat = "timestamp"\nid = "long"\nsku = "string"', YEAR)


def load(case: Case, memory: str) -> dict[str, Run]:
    """Files are staged in a folder, so that the disk is free again afterwards."""
    datasource, runs = f"scale_{time.time_ns()}", {}
    with tempfile.TemporaryDirectory() as store:
        for step in filter(None, [case, case.then]):
            job = step.job.replace('datasource = "scale"', f'datasource = "{datasource}"')
            flags = [*step.flags, "--engine", "direct", "--memory", memory]
            run = runs[step.name] = ingest(job, flags, None, services.folder_config(store))
            print(step.name, memory, f"{run.seconds:.1f} s", *run.usage(), run.report["seconds"], file=sys.stderr)
    # Druid takes longer to kill a year of segments than to load them, and they are small.
    if case.flags != YEAR:
        services.drop(datasource)
        services.empty_deep_storage()
    return runs


def measure(shape: Callable[[int, str], Iterator[Case]], rows: int) -> None:
    runs: dict[tuple[str, str], list[Run]] = {}
    for size in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            for case in shape(size, folder):
                for memory in MEMORIES:
                    for name, run in load(case, memory).items():
                        runs.setdefault((name, memory), []).append(run)
    lines = [
        [
            *case,
            f"{small.seconds:.1f} s",
            f"{large.seconds:.1f} s",
            f"{large.seconds / small.seconds:.1f}×",
            *large.usage(),
        ]
        for case, (small, large) in runs.items()
    ]
    print_table(["", "`--memory`", "Small", "Large", "Growth", "Own CPU", "Peak memory"], lines)


def run_all(rows: int) -> None:
    for shape in (quotes, wide, long_strings, year):
        measure(shape, rows)
