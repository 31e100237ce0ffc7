"""Loads each awkward shape at a size and at ten times that, with the direct engine, and shows time and peak memory."""

import tempfile
import time
from collections.abc import Callable, Iterator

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

Case = tuple[str, str, list[str]]
"""A name, a job whose datasource is `scale`, and its flags."""


def quotes(rows: int, _folder: str) -> Iterator[Case]:
    services.psql(QUOTES.script, rows)
    yield "Plain", QUOTES.job("scale"), HOUR
    yield "With a key", keys.KEYED + QUOTES.job("scale"), HOUR
    yield "Upsert, first load", keys.upsert_job("scale", "quotes"), []
    yield "Groups, nearly one for each row", shapes.group_job("scale", ["sku", "store_id"]), HOUR
    services.psql("DROP TABLE quotes", 0)


def table(name: str, rows: int, columns: dict[str, tuple[str, str]]) -> Iterator[Case]:
    workload = Workload("shape", 1, *generated("shape", columns), {})
    services.psql(workload.script, rows)
    yield name, workload.job("scale"), HOUR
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
    yield "A year of hours in one file", f'{head}[columns]\nat = "timestamp"\nid = "long"\nsku = "string"', YEAR


def load(job: str, flags: list[str], memory: str) -> Run:
    """Files are staged in a folder, so that the disk is free again afterwards."""
    datasource = f"scale_{time.time_ns()}"
    with tempfile.TemporaryDirectory() as store:
        job = job.replace('datasource = "scale"', f'datasource = "{datasource}"')
        run = ingest(job, [*flags, "--engine", "direct", "--memory", memory], None, services.folder_config(store))
    services.drop(datasource, "2025/2027")
    return run


def measure(shape: Callable[[int, str], Iterator[Case]], rows: int) -> None:
    runs: dict[tuple[str, str], list[Run]] = {}
    for size in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            for name, job, flags in shape(size, folder):
                for memory in MEMORIES:
                    runs.setdefault((name, memory), []).append(load(job, flags, memory))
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
    for shape in (wide, long_strings, year, quotes):
        measure(shape, rows)
