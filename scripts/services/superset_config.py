"""Superset for tests: everything in one folder, with a cache of chart data."""

import os

HOME: str = os.environ["SUPERSET_HOME"]
SECRET_KEY: str = "test-only-0123456789abcdef0123456789abcdef"
SQLALCHEMY_DATABASE_URI: str = f"sqlite:///{HOME}/superset.db?check_same_thread=false"
DATA_CACHE_CONFIG: dict[str, object] = {
    "CACHE_TYPE": "FileSystemCache",
    "CACHE_DIR": f"{HOME}/data-cache",
    "CACHE_DEFAULT_TIMEOUT": 3600,
}
RATELIMIT_ENABLED: bool = False
