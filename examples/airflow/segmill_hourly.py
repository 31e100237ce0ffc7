"""Loads each hour with segmill: several machines stage a shard each, and one then publishes.

Copy this into your DAGs folder. Every worker needs `segmill`, the job and its `segmill.toml`, and nothing else in common
but the store.
"""

import os
import subprocess
import tempfile
from datetime import UTC, datetime, timedelta

from airflow.sdk import DAG, CronDataIntervalTimetable, get_current_context, task
from airflow.sdk.exceptions import AirflowFailException

JOB = os.environ.get("SEGMILL_JOB", "/etc/segmill/quotes.toml")
SHARDS = 3
DELAY = timedelta(minutes=5)
"""How long after its hour a row may still be committed."""
WILL_FAIL_AGAIN = {2, 3}
"""The exit codes for a wrong job and for bad data."""


def segmill(command: str, *flags: str) -> None:
    context = get_current_context()
    interval = f"{context['data_interval_start'].isoformat()}/{context['data_interval_end'].isoformat()}"
    arguments = ["segmill", command, JOB, "--interval", interval, "--run", context["run_id"], *flags]
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=False)
    print(run.stderr, run.stdout)
    if run.returncode in WILL_FAIL_AGAIN:
        raise AirflowFailException(run.stderr)
    run.check_returncode()


def hour_has_settled() -> bool:
    end = get_current_context()["data_interval_end"]
    return end is not None and datetime.now(UTC) >= end + DELAY


def stage(shard: int) -> None:
    segmill("stage", "--shard", f"{shard}/{SHARDS}")


def publish() -> None:
    segmill("publish")


with DAG(
    "segmill_hourly",
    # With a bare cron string, Airflow 3 gives each run an empty data interval.
    schedule=CronDataIntervalTimetable("0 * * * *", timezone="UTC"),
    start_date=datetime(2026, 1, 1, tzinfo=UTC),  # the first hour to load
    catchup=True,
    max_active_runs=4,
    default_args={"retries": 3, "retry_delay": timedelta(minutes=1)},
):
    settled = task.sensor(mode="reschedule")(hour_has_settled)()
    settled >> task(stage).expand(shard=list(range(1, SHARDS + 1))) >> task(publish)()
