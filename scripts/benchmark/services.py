"""The stack's addresses, and the few Druid calls that the benchmark makes."""

import os
import subprocess
import time
from typing import Any

import requests

OFFSET = int(os.environ.get("STACK_OFFSET", "0"))
DRUID = f"http://127.0.0.1:{18888 + OFFSET}"
S3 = f"http://127.0.0.1:{18333 + OFFSET}"
POSTGRES = f"postgresql://postgres@127.0.0.1:{15432 + OFFSET}/postgres?sslmode=disable"
HOUR = "2026-03-01T10:00:00Z/2026-03-01T11:00:00Z"
CONFIG = f"""
[store]
url = "s3://stage/segmill"
endpoint = "{S3}"
access_key_id = "devkey"
secret_access_key = "devsecret"
[druid]
url = "{DRUID}"
deep_storage = "s3://deep/segments"
[databases.shop]
url = "{POSTGRES}"
"""


def folder_config(store: str, database: str = POSTGRES) -> str:
    """Connections that stage in a folder."""
    deep = f'{{ url = "s3://deep/segments", endpoint = "{S3}" }}'
    druid = f'[druid]\nurl = "{DRUID}"\ndeep_storage = {deep}'
    return f'[store]\nurl = "{store}"\n{druid}\n[databases.shop]\nurl = "{database}"'


def psql(script: str, rows: int) -> None:
    command = ["psql", "-qX", "-v", "ON_ERROR_STOP=1", "-v", f"rows={rows}", POSTGRES]
    subprocess.run(command, input=f"SET client_min_messages = warning;\n{script}", text=True, check=True)


def post(path: str, body: object) -> Any:
    reply = requests.post(f"{DRUID}/druid/{path}", json=body, timeout=600)
    reply.raise_for_status()
    return reply.json() if reply.content else None


def sql(query: str) -> Any:
    context = {"useCache": False, "populateCache": False, "useApproximateTopN": False}
    return post("v2/sql", {"query": query, "resultFormat": "array", "context": context})


def await_rows(datasource: str, rows: int) -> None:
    """Asks natively, as segmill does, because SQL learns of a datasource later."""
    count = [{"type": "count", "name": "rows"}]
    query = {"queryType": "timeseries", "dataSource": datasource, "intervals": [HOUR], "granularity": "all"}
    deadline = time.monotonic() + 600
    while [bucket["result"]["rows"] for bucket in post("v2", query | {"aggregations": count})] != [rows]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Druid does not serve {rows} rows of {datasource}")
        time.sleep(0.1)


def await_task(task: str) -> None:
    url = f"{DRUID}/druid/indexer/v1/task/{task}/status"
    while (status := requests.get(url, timeout=60).json()["status"])["statusCode"] == "RUNNING":
        time.sleep(0.25)
    if status["statusCode"] != "SUCCESS":
        raise RuntimeError(status["errorMsg"])


def segment_bytes(datasource: str) -> int:
    segments = post(f"coordinator/v1/metadata/datasources/{datasource}/segments?full", [HOUR])
    return sum(segment["size"] for segment in segments)


def drop(datasource: str, interval: str = HOUR) -> None:
    """Frees the disk and the Historical for the next contender."""
    post(f"indexer/v1/datasources/{datasource}/markUnused", {"interval": interval})
    await_task(post("indexer/v1/task", {"type": "kill", "dataSource": datasource, "interval": interval})["task"])
    time.sleep(3)


def empty_deep_storage() -> None:
    """SeaweedFS takes minutes to free the space of deleted files, and none to drop a bucket's volumes."""
    requests.get(f"http://127.0.0.1:{19333 + OFFSET}/col/delete?collection=deep", timeout=60).raise_for_status()
