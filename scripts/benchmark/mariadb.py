"""Reads the quotes from MariaDB into Parquet, beside ConnectorX."""

import subprocess
import tempfile
import time
from typing import Any

import connectorx
import pyarrow.parquet

import services
from runs import ingest, print_table, settle
from workloads import WORKLOADS

PORT = 13306 + services.OFFSET
URL = f"mysql://root@127.0.0.1:{PORT}/shop"
TABLE = """
    DROP TABLE IF EXISTS quotes;
    CREATE TABLE quotes (
        quoted_at DATETIME(6) NOT NULL, quote_id BIGINT PRIMARY KEY, sku VARCHAR(20), store_id INT, region VARCHAR(20),
        channel VARCHAR(20), member_tier VARCHAR(20), currency CHAR(3), list_price DECIMAL(12,2), sale_price DECIMAL(12,2),
        quantity INT, updated_at DATETIME(6)) CHARSET utf8mb4;
    SET unique_checks = 0, foreign_key_checks = 0, sql_mode = '';
    LOAD DATA LOCAL INFILE '{}' INTO TABLE quotes"""


def execute(sql: str) -> None:
    client = ["mariadb", "--no-defaults", "--local-infile", "-h127.0.0.1", f"-P{PORT}", "-uroot", "shop"]
    subprocess.run([*client, "-e", sql], check=True)


def run_all(rows: int, repeats: int) -> None:
    """PostgreSQL's quotes table must hold `rows` rows, which are copied."""
    quotes, datasource = WORKLOADS["quotes"], f"mariadb_{time.time_ns()}"
    columns = ", ".join(
        f"{name}::timestamp" if pinned == "timestamp" else name for name, pinned in quotes.columns.items()
    )
    with tempfile.TemporaryDirectory() as folder:
        services.psql(
            f"SET TimeZone = UTC;\n\\copy (SELECT {columns} FROM quotes ORDER BY quote_id) TO '{folder}/rows'", rows
        )
        execute(TABLE.format(f"{folder}/rows"))

        config = services.folder_config(f"{folder}/store", f"{URL}?ssl-mode=disabled")
        job, hour = quotes.job(datasource), ["--interval", services.HOUR]
        ingest(job, [*hour, "--engine", "direct"], [("loaded", rows)], config)
        runs, theirs = [], []
        ways: list[dict[str, Any]] = [{}, {"partition_on": "quote_id", "partition_num": 2}]
        for partitions in ways * repeats:
            runs.append(ingest(job, hour, [("unchanged", rows)], config))
            settle()
            started = time.monotonic()
            table = connectorx.read_sql(URL, "SELECT * FROM quotes", return_type="arrow", **partitions)
            pyarrow.parquet.write_table(table, f"{folder}/quotes.parquet")
            theirs.append(time.monotonic() - started)
            del table
    ours = min(runs, key=lambda run: run.staging)
    lines = [
        ["ConnectorX, the better of one partition and two", f"{min(theirs):.1f} s", "", "", ""],
        ["segmill", f"{ours.staging:.1f} s", f"{min(theirs) / ours.staging:.2f}×", *ours.usage()],
    ]
    print_table(["MariaDB to Parquet", "Time", "Against ConnectorX", "Own CPU", "Peak memory"], lines)
    services.drop(datasource)
