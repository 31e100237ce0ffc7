"""Benchmarks of running unattended: a backfill, status and idle ticks on a long history, and the service's memory."""

import json
import sqlite3
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import services
from runs import ingest, print_table
from workloads import WORKLOADS

HOURS = 720
SERVICE_LOADS = 200
REST = "quote_id, sku, store_id, region, channel, member_tier, currency, list_price, sale_price, quantity, updated_at"


def backfill(rows: int) -> None:
    """The same rows, in one hour and spread over many."""
    each, table = rows // 1000, []
    for hours in (1, HOURS):
        script = f"""
            DROP TABLE IF EXISTS spread; CREATE UNLOGGED TABLE spread AS
            SELECT quoted_at + (quote_id - 1) / {each * HOURS // hours} * interval '1 hour' AS quoted_at, {REST}
            FROM quotes WHERE quote_id <= :rows; VACUUM (FREEZE, ANALYZE) spread"""
        services.psql(script, each * HOURS)
        datasource = f"backfill_{time.time_ns()}"
        job = WORKLOADS["quotes"].job(datasource).replace('table = "quotes"', 'table = "spread"')
        flags = ["--interval", f"2026-03-01T10/PT{hours}H", "--engine", "direct"]
        run = ingest(job, flags, [("loaded", each * HOURS // hours)] * hours, verb="backfill")
        table.append((hours, run))
        services.post(f"indexer/v1/datasources/{datasource}/markUnused", {"interval": "2026/2027"})
    lines = [
        [f"{hours} of {each * HOURS // hours:,} rows", f"{run.staging:.1f} s", f"{run.seconds:.1f} s"]
        + [f"{run.seconds / table[0][1].seconds:.1f}×", *run.usage()]
        for hours, run in table
    ]
    print_table(["Backfill, in hours", "Staged", "In all", "Of one hour", "Own CPU", "Peak memory"], lines)


def history() -> None:
    """A drop rule lets an upsert record a version for every hour, without Druid having to load them."""
    table = []
    for hours in (24, 8760):
        datasource = f"history_{time.time_ns()}"
        services.post(f"coordinator/v1/rules/{datasource}", [{"type": "dropForever"}])
        query = (
            f"SELECT timestamptz '2025-01-01Z' + n * interval '1 hour' AS at, n FROM generate_series(0, {hours - 1}) n"
        )
        job = f"""datasource = "{datasource}"
            time = "at"
            columns = {{ at = "timestamp", n = "long" }}
            source = {{ database = "shop", query = "{query}" }}\n"""
        ingest(f'mode = "upsert"\nkey = "at"\n{job}', [], None)
        job += '[schedule]\nstart = "2025-01-01"'
        now = ["--now", "2025-01-02T00:30" if hours == 24 else "2026-01-01T00:30"]
        ingest(job, now, None)
        status, tick = (
            statistics.median(ingest(job, now, None, verb=verb).seconds for _ in range(5))
            for verb in ("status", "ingest")
        )
        table.append([f"{hours:,} hours", f"{status:.2f} s", f"{tick:.3f} s"])
    print_table(["History on S3", "status", "A tick with nothing due"], table)


def service() -> None:
    """Each load's hook changes the source, so that the next has something to publish."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with sqlite3.connect(folder / "source.db") as db:
            db.execute("CREATE TABLE prices (sku, price)")
            db.executemany("INSERT INTO prices VALUES (?, 1)", ([f"sku {n}"] for n in range(10_000)))
        (folder / "segmill.toml").write_text(f'{services.CONFIG}[databases.lite]\nurl = "sqlite:source.db"')
        (folder / "job.toml").write_text(f"""datasource = "served_{time.time_ns()}"
            mode = "snapshot"
            granularity = "all"
            engine = "direct"
            columns = {{ sku = "string", price = "long" }}
            source = {{ database = "lite", table = "prices", on_change = "UPDATE prices SET price = price + 1" }}
            schedule = {{ every = "100ms" }}""")
        resident = []
        command = ["segmill", "serve", name, "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            for line in map(json.loads, process.stderr or []):
                if [chunk["outcome"] for chunk in line.get("chunks", [])] == ["loaded"]:
                    resident.append(int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) / 256)
                if len(resident) == SERVICE_LOADS:
                    process.terminate()
                    break
    starts = range(0, SERVICE_LOADS, 50)
    medians = [f"{statistics.median(resident[start : start + 50]):.0f} MiB" for start in starts]
    print_table(["Service, loads", *(f"{start + 1} to {start + 50}" for start in starts)], [["Resident", *medians]])


def run_all(rows: int, _repeats: int) -> None:
    """The quotes table must hold `rows` rows."""
    backfill(rows)
    history()
    service()
