"""The pipeline that a team would write instead: DuckDB to Parquet on S3, then Druid's own indexer.

`plain` leaves Druid's other defaults, and `tuned` is the best configuration found.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import duckdb
from duckdb_extensions import import_extension

from services import HOUR, POSTGRES, S3, await_rows, await_task, post
from workloads import Workload

HALF_PAST = 1772361000000
TUNING = {
    "partitionsSpec": {"type": "dynamic", "maxRowsPerSegment": 6_000_000},
    "maxRowsInMemory": 250_000,
    "indexSpec": {"longEncoding": "auto"},
    "indexSpecForIntermediatePersists": {"dimensionCompression": "uncompressed", "metricCompression": "none"},
}


def field(name: str, pinned: str) -> tuple[str, str, str]:
    """A column's name and type in Druid, and DuckDB's expression for it."""
    if pinned == "timestamp":
        return name, "long", f'epoch_ms("{name}")'
    if pinned.startswith("decimal"):
        return f"{name}_e2", "long", f'("{name}" * 100)::bigint'
    return name, pinned, f'"{name}"'


def connect() -> duckdb.DuckDBPyConnection:
    import_extension("postgres_scanner")
    db = duckdb.connect()
    db.sql(f"LOAD postgres_scanner; ATTACH '{POSTGRES}' AS pg (TYPE postgres, READ_ONLY)")
    db.sql("SET enable_progress_bar = false")
    return db


def extract(db: duckdb.DuckDBPyConnection, workload: Workload, folder: Path, tuned: bool) -> list[Path]:
    """Writes two files, one for each core that Druid has."""
    at = f'"{next(iter(workload.columns))}"'
    values = ", ".join(
        f'{value} AS "{name}"' for name, _, value in map(field, *zip(*workload.columns.items(), strict=True))
    )
    start, end = HOUR.split("/")
    select = f"SELECT {values} FROM pg.{workload.table} AS t WHERE t.{at} >= '{start}' AND t.{at} < '{end}'"
    if tuned:
        db.sql(f"CREATE TABLE hour AS {select}")
        for half, test in enumerate(["<", ">="]):
            db.sql(f"COPY (FROM hour WHERE {at} {test} {HALF_PAST} ORDER BY {at}) TO '{folder}/{half}.parquet'")
    else:
        db.sql("SET preserve_insertion_order = false")
        db.sql(f"COPY ({select}) TO '{folder}' (FORMAT parquet, PER_THREAD_OUTPUT)")
    return sorted(folder.iterdir())


def task(workload: Workload, datasource: str, keys: list[str], tuned: bool) -> dict[str, object]:
    (at, _, _), *dimensions = (field(*column) for column in workload.columns.items())
    schema = {
        "dataSource": datasource,
        "timestampSpec": {"column": at, "format": "millis"},
        "dimensionsSpec": {"dimensions": [{"name": name, "type": kind} for name, kind, _ in dimensions]},
        "granularitySpec": {"segmentGranularity": "HOUR", "rollup": False, "intervals": [HOUR]},
    }
    io = {
        "type": "index_parallel",
        "inputSource": {"type": "s3", "objects": [{"bucket": "stage", "path": key} for key in keys]},
        "inputFormat": {"type": "parquet"},
    }
    tuning = {
        "type": "index_parallel",
        "splitHintSpec": {"type": "maxSize", "maxNumFiles": 1},
        "maxNumConcurrentSubTasks": 2,
        **(TUNING if tuned else {}),
    }
    return {"type": "index_parallel", "spec": {"dataSchema": schema, "ioConfig": io, "tuningConfig": tuning}}


def load(workload: Workload, datasource: str, rows: int, tuned: bool) -> tuple[float, float]:
    """The seconds until the files are staged, and until every row is queryable."""
    credentials = {"aws_access_key_id": "devkey", "aws_secret_access_key": "devsecret"}
    s3 = boto3.client("s3", endpoint_url=S3, region_name="us-east-1", **credentials)
    with connect() as db, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        started = time.monotonic()
        files = extract(db, workload, Path(folder), tuned)
        keys = [f"{datasource}/{file.name}" for file in files]
        list(pool.map(lambda file, key: s3.upload_file(str(file), "stage", key), files, keys))
        staging = time.monotonic() - started
        await_task(post("indexer/v1/task", task(workload, datasource, keys, tuned))["task"])
        await_rows(datasource, rows)
        return staging, time.monotonic() - started
