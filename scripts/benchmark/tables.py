"""Replaces an hour of a PostgreSQL table, beside the usual transaction and a bare pipe."""

import subprocess
import time

import services
from runs import Run, ingest, print_table, settle
from workloads import ROOT, WORKLOADS

HOUR = ["--interval", services.HOUR, "--force"]
START, END = services.HOUR.split("/")
WITHIN = f"quoted_at >= '{START}' AND quoted_at < '{END}'"
USUAL = [
    "BEGIN",
    "CREATE TEMP TABLE incoming (LIKE quotes) ON COMMIT DROP",
    "COPY incoming FROM STDIN (FORMAT binary)",
    f"DELETE FROM usual WHERE {WITHIN}",
    "INSERT INTO usual SELECT * FROM incoming",
    "COMMIT",
]


def rest() -> None:
    """No contender pays for the dirty pages of the one before."""
    services.psql("CHECKPOINT", 0)


def pipe(statements: list[str]) -> float:
    """Times one psql that copies the hour out, piped into another that runs these."""
    psql = ["psql", "-qX", "-v", "ON_ERROR_STOP=1", services.POSTGRES]
    rest()
    settle()
    started = time.monotonic()
    read = f"COPY (SELECT * FROM quotes WHERE {WITHIN}) TO STDOUT (FORMAT binary)"
    with subprocess.Popen([*psql, "-c", read], stdout=subprocess.PIPE) as source:
        subprocess.run([*psql, *(f"-c{statement}" for statement in statements)], stdin=source.stdout, check=True)
    return time.monotonic() - started


def reload(job: str, index: str, repeats: int) -> Run:
    """The best of the loads that follow a first."""
    runs = []
    for _ in range(repeats + 1):
        rest()
        runs.append(ingest(f'{job}\n[target]\ndatabase = "shop"\nindexes = ["{index}"]', HOUR, None))
    return min(runs[1:], key=lambda run: run.seconds)


def race(name: str, index: str, repeats: int) -> None:
    usual, bare = [], []
    for _ in range(repeats):
        services.psql(f"CREATE TABLE usual AS TABLE quotes; CREATE INDEX ON usual ({index}); VACUUM ANALYZE usual", 0)
        usual.append(pipe(USUAL))
        services.psql("DROP TABLE usual; CREATE TABLE bare (LIKE quotes)", 0)
        bare.append(pipe(["COPY bare FROM STDIN (FORMAT binary)"]))
        services.psql("DROP TABLE bare", 0)
    ours = reload(WORKLOADS["quotes"].job(name), index, repeats)
    services.psql(f"DROP TABLE {name}", 0)
    times = {
        "Temp table, DELETE and INSERT": min(usual),
        "Bare pipe, with no index": min(bare),
        "segmill": ours.seconds,
    }
    table = [[who, f"{seconds:.1f} s", f"{min(usual) / seconds:.1f}×"] for who, seconds in times.items()]
    print_table([f"Replacing an hour, with an index on {index}", "In all", "Against the usual"], table)
    print_table(list(ours.report["seconds"]), [[f"{seconds:.1f} s" for seconds in ours.report["seconds"].values()]])


def run_all(rows: int, repeats: int) -> None:
    """The quotes table must hold `rows` rows."""
    name = f"table_{time.time_ns()}"
    # Ids arrive in their order, which is the usual transaction's best case.
    for index in ("sku", "quote_id"):
        race(name, index, repeats)

    script = (ROOT / "sample-data/price_list.sql").read_text().replace(":skus", str(rows // 800))
    services.psql(script.replace(":noise", "0"), rows)
    clustered = (ROOT / "specs/price_list.toml").read_text()
    table = []
    for who, job in {"unclustered": clustered.split("[cluster]")[0], "clustered": clustered}.items():
        run = reload(job.replace('datasource = "price_list"', f'datasource = "{name}_{who}"'), "sku", repeats)
        table.append([who, f"{run.report['chunks'][0]['rows']:,}", f"{run.seconds:.1f} s", *run.usage()])
        services.psql(f"DROP TABLE IF EXISTS {name}_{who}, {name}_{who}_groups CASCADE", 0)
    print_table(["Price list", "Rows", "In all", "Own CPU", "Peak memory"], table)
