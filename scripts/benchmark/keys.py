"""Benchmarks of keyed jobs: a 1% upsert, latest row per key, and a small upsert on a long history."""

import socket
import socketserver
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlparse

import peer
import services
from runs import Run, duckdb_seconds, ingest, print_table
from workloads import WORKLOADS

QUOTES = WORKLOADS["quotes"]
KEYED = 'key = ["quote_id"]\nlatest_by = ["updated_at"]\nengine = "direct"\n'
TABLE = 'database = "shop"\ntable = "quotes"'


def upsert_job(datasource: str, table: str) -> str:
    source = f'database = "shop"\ntable = "{table}"\nchanged_at = "updated_at"\noverlap = "0s"'
    return f'mode = "upsert"\n{KEYED}{QUOTES.job(datasource).replace(TABLE, source)}'


def one_percent(rows: int, repeats: int, reload_seconds: float) -> None:
    """Leaves the table changed."""
    datasource = f"upsert_{time.time_ns()}"
    job = upsert_job(datasource, "quotes")
    runs = [("First load, with its key index", ingest(job, [], [("loaded", rows)]))]
    changes = []
    for repeat in range(repeats):
        change = "SET list_price = list_price + 1, updated_at = now()"
        services.psql(f"UPDATE quotes {change} WHERE quote_id % 100 = {repeat}; VACUUM quotes", rows)
        changes.append(ingest(job, [], [("loaded", rows)]))
    runs.append(("1% of the rows changed", min(changes, key=lambda run: run.seconds)))
    table = [[name, f"{run.seconds:.1f} s", f"{reload_seconds / run.seconds:.1f}×", *run.usage()] for name, run in runs]
    print_table(["Upsert", "In all", "Against tuned", "Own CPU", "Peak memory"], table)
    services.drop(datasource)


def latest_per_key(rows: int, repeats: int) -> None:
    """Both read one local Parquet file, in which each key has two rows, and write Parquet to a folder."""
    with peer.connect() as db, tempfile.TemporaryDirectory() as folder:
        source = f"{folder}/source.parquet"
        db.sql(f"COPY (SELECT * REPLACE (quote_id * 7919 % {rows // 2} AS quote_id) FROM pg.quotes) TO '{source}'")
        latest = "QUALIFY row_number() OVER (PARTITION BY quote_id ORDER BY updated_at DESC) = 1"
        datasource = f"latest_{time.time_ns()}"
        job = KEYED + QUOTES.job(datasource).replace(TABLE, f'files = "{source}"')
        config = services.folder_config(f"{folder}/store")
        ingest(job, ["--interval", services.HOUR], [("loaded", rows // 2)], config)
        theirs, ours = [], []
        for _ in range(repeats + 1):
            theirs.append(duckdb_seconds(f"COPY (FROM '{source}' {latest}) TO '{folder}/latest.parquet'"))
            # A run that finds the chunk unchanged has done all the work of staging, and asks no more of Druid.
            flags = ["--interval", services.HOUR, "--engine", "indexer"]
            ours.append(ingest(job, flags, [("unchanged", rows // 2)], config))
    best = min(ours, key=lambda run: run.staging)
    table = [
        ["DuckDB", f"{min(theirs):.1f} s", "", "", ""],
        ["segmill", f"{best.staging:.1f} s", f"{min(theirs) / best.staging:.2f}×", *best.usage()],
    ]
    print_table(["Latest per key", "Staged", "Against DuckDB", "Own CPU", "Peak memory"], table)
    services.drop(datasource)


@contextmanager
def counted_s3() -> Iterator[tuple[str, list[int]]]:
    """An address that leads to S3, and a list whose sum is the number of requests so far."""
    counts: list[int] = []

    def pump(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                counts.append(data.count(b" HTTP/1.1\r\n"))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", urlparse(services.S3).port)) as s3:
                for end in (s3, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(s3, self.request), daemon=True).start()
                pump(self.request, s3)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", counts
        server.shutdown()


def small_upsert(hours: int) -> list[str]:
    """Updates 100 rows of the latest hour and adds 100, nine times over. Every hour has 10,000 rows."""
    shifted = "date_trunc('hour', quoted_at) - quote_id / 10000 * interval '1 hour', -quote_id"
    rest = "sku, store_id, region, channel, member_tier, currency, list_price, sale_price, quantity"
    script = f"""
        DROP TABLE IF EXISTS history; CREATE UNLOGGED TABLE history (LIKE quotes);
        INSERT INTO history SELECT {shifted}, {rest}, '2026-03-01' FROM quotes WHERE quote_id < :rows;
        CREATE INDEX ON history (updated_at); ANALYZE history"""
    services.psql(script, hours * 10_000)
    job = upsert_job(f"history_{time.time_ns()}", "history")
    ingest(job, [], None)
    runs: list[Run] = []
    with counted_s3() as (endpoint, counts):
        for repeat in range(1, 10):
            change = f"""
                UPDATE history SET list_price = list_price + 1, updated_at = now() WHERE quote_id BETWEEN -100 AND -1;
                INSERT INTO history SELECT quoted_at, quote_id + {repeat * 1000}, {rest}, now() FROM history
                WHERE quote_id BETWEEN -100 AND -1"""
            services.psql(change, 0)
            config = services.CONFIG.replace(services.S3, endpoint)
            runs.append(ingest(job, [], [("loaded", 9999 + 100 * repeat)], config))
    seconds, staging = (statistics.median(times) for times in zip(*((r.seconds, r.staging) for r in runs), strict=True))
    return [f"{hours} hours", f"{staging:.2f} s", f"{seconds:.2f} s", f"{sum(counts) / len(runs):.1f}"]


def run_all(rows: int, repeats: int) -> None:
    """The quotes table must hold `rows` rows."""
    latest_per_key(rows, repeats)
    hours = max(rows // 200_000, 1)
    print_table(["History", "Staged", "In all", "Store requests"], [small_upsert(hours), small_upsert(10 * hours)])
