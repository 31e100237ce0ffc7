"""Runs one query in a process of its own, as segmill's runs have, and prints the seconds that DuckDB took."""

import sys
import time

import peer

with peer.connect() as db:
    db.sql("SET preserve_insertion_order = false")
    started = time.monotonic()
    db.sql(sys.argv[1])
    print(time.monotonic() - started)
