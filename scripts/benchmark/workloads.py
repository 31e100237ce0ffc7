"""The tables that are loaded, and six typical queries on each."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Workload:
    table: str
    share: float
    """Of --rows, so that each table holds about as many values."""
    script: str
    columns: dict[str, str]
    """Pinned types, the time column first."""
    queries: dict[str, str]

    def job(self, datasource: str) -> str:
        head = f'datasource = "{datasource}"\ntime = "{next(iter(self.columns))}"\n'
        source = f'[source]\ndatabase = "shop"\ntable = "{self.table}"\n[columns]\n'
        return head + source + "".join(f'{name} = "{pinned}"\n' for name, pinned in self.columns.items())


def six_queries(amount: str, few: str, many: str, one_of_many: str, number: str) -> dict[str, str]:
    ten_minutes = "TIME_IN_INTERVAL(__time, '2026-03-01T10:20Z/PT10M')"
    return {
        "total": f"SELECT SUM({amount}), MAX({amount}) FROM {{}}",
        "by minute": f"SELECT FLOOR(__time TO MINUTE), SUM({amount}) FROM {{}} GROUP BY 1",
        "by category": f"SELECT {few}, COUNT(*), SUM({amount}) FROM {{}} GROUP BY 1 ORDER BY 1",
        "top items": f"SELECT {many}, SUM({amount}) FROM {{}} WHERE {ten_minutes} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
        "one item": f"SELECT COUNT(*), SUM({amount}) FROM {{}} WHERE {many} {one_of_many}",
        "number range": f"SELECT {few}, MIN({amount}) FROM {{}} WHERE {number} BETWEEN 3 AND 40 GROUP BY 1 ORDER BY 1",
    }


def generated(table: str, columns: dict[str, tuple[str, str]]) -> tuple[str, dict[str, str]]:
    """Each column has a pinned type, and an expression in which `#` is a random number of its own."""
    at = "timestamptz '2026-03-01 10:00:00+00' + # % 3600000000 * interval '1 microsecond'"
    columns = {"at": ("timestamp", at)} | columns
    values = ", ".join(
        expression.replace("#", f"(hashint8extended(i, {seed}) & 9223372036854775807)") + f" AS {name}"
        for seed, (name, (_, expression)) in enumerate(columns.items())
    )
    script = f"""
        SET jit = off; DROP TABLE IF EXISTS {table};
        CREATE UNLOGGED TABLE {table} AS SELECT {values} FROM generate_series(1::bigint, :rows) AS i;
        VACUUM (FREEZE, ANALYZE) {table};"""
    return script, {name: pinned for name, (pinned, _) in columns.items()}


def wide_column(number: int) -> tuple[str, str]:
    values = 10 ** (1 + number // 5 % 4)
    return [
        ("string", f"'label-' || # % {values}"),
        ("long", f"# % {values * 50}"),
        ("decimal(12,2)", f"(# % {values * 100} / 100.0)::numeric(12,2)"),
        ("double", f"CASE WHEN # % 10 > 0 THEN (# / 10 % {values * 100})::float8 / 7 END"),
        ("string", f"CASE WHEN # % 3 > 0 THEN 'option ' || # / 3 % {2 + number // 3} END"),
    ][number % 5]


TEXTS = {
    "site": ("string", "'shop-' || # % 30"),
    "url": ("string", "'https://shop.example/catalog/' || # % 500 || '/item/' || md5(i::text) || '?ref=' || # % 9973"),
    "note": ("string", "repeat(md5((# % (:rows * 20::bigint))::text) || ' ', 3 + (# % 5)::int)"),
    "seller": ("long", "# % 1000"),
    "price": ("decimal(12,2)", "(# % 100000 / 100.0)::numeric(12,2)"),
}

WORKLOADS = {
    "quotes": Workload(
        "quotes",
        1,
        (ROOT / "sample-data/quotes.sql").read_text(),
        tomllib.loads((ROOT / "specs/quotes.toml").read_text())["columns"],
        six_queries("list_price_e2", "region", "sku", "= 'SKU-0012345'", "store_id"),
    ),
    "wide": Workload(
        "wide",
        0.12,
        *generated("wide", {f"c{number}": wide_column(number) for number in range(99)}),
        six_queries("c17_e2", "c4", "c15", "= 'label-1234'", "c1"),
    ),
    "texts": Workload(
        "texts",
        0.3,
        *generated("texts", TEXTS),
        six_queries("price_e2", "site", "url", "LIKE 'https://shop.example/catalog/42/%'", "seller"),
    ),
}
