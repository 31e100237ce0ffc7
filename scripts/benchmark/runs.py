"""Running segmill, and printing results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import services


@dataclass
class Run:
    staging: float
    seconds: float
    cpu: float | None = None
    peak_bytes: int | None = None
    report: dict[str, Any] = field(default_factory=dict)

    def usage(self) -> list[str]:
        return [f"{self.cpu:.1f} s", f"{self.peak_bytes / 2**20:.0f} MiB"] if self.cpu and self.peak_bytes else ["", ""]


def settle() -> None:
    """Otherwise a run pays for writing out the files of the one before, or gains by the memory that it has just freed.

    A virtual machine gives free memory back to its host within seconds, and touching it again then costs more.
    """
    os.sync()
    time.sleep(3)


def segmill(arguments: list[str], job: str, config: str) -> Run:
    """Runs in a folder that has `job.toml` and its connections."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "segmill.toml").write_text(config)
        (folder / "job.toml").write_text(job)
        # A child's peak memory starts at its parent's, so a fresh, small interpreter stands in between.
        command = [sys.executable, str(Path(__file__).with_name("measure.py")), "segmill", *arguments, "--json"]
        keys = {"AWS_ACCESS_KEY_ID": "devkey", "AWS_SECRET_ACCESS_KEY": "devsecret"}
        run = subprocess.run(command, cwd=folder, env=os.environ | keys, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"segmill {' '.join(arguments)}: {run.stderr}")
    report, usage = map(json.loads, run.stdout.splitlines())
    steps = report.get("seconds", {})
    return Run(steps.get("checking", 0) + steps.get("staging", 0), **usage, report=report)


def ingest(
    job: str,
    flags: list[str],
    expected: list[tuple[str, int]] | None,
    config: str = services.CONFIG,
    verb: str = "ingest",
) -> Run:
    """`expected` has each chunk's outcome and rows."""
    settle()
    run = segmill([verb, "job.toml", *flags], job, config)
    if expected and [(chunk["outcome"], chunk["rows"]) for chunk in run.report["chunks"]] != expected:
        sys.exit(f"segmill was to give {expected}: {run.report}")
    return run


def duckdb_seconds(query: str) -> float:
    settle()
    return float(subprocess.check_output([sys.executable, str(Path(__file__).with_name("duck.py")), query]))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), "", sep="\n", flush=True)
