"""Kinto, in an environment of its own, with public collections of the same items."""

import json
import random
import subprocess
import venv
from datetime import UTC, datetime, timedelta

import httpx
import psycopg

from tests.support.environment import ROOT, clean_environment
from tests.support.services import running
from tests.support.waiting import free_port

PACKAGES = ["kinto[postgresql]==26.5.0", "granian"]
BUCKET = "/v1/buckets/b"
CONFIGURATION = """
[app:main]
use = egg:kinto
kinto.storage_backend = kinto.core.storage.postgresql
kinto.storage_url = {url}
kinto.permission_backend = kinto.core.permission.postgresql
kinto.permission_url = {url}
kinto.cache_backend = kinto.core.cache.memory
kinto.userid_hmac_secret = benchmark
kinto.bucket_create_principals = system.Everyone
multiauth.policies = basicauth
"""
FIRST_TIMESTAMP = 1_700_000_000_000


def start(bench, collections):
    folder, url, port = bench.folder / "kinto", bench.database(), free_port()
    venv.create(folder, with_pip=True)
    pins = [line for line in (ROOT / "constraints.txt").read_text().split() if "granian" in line]
    subprocess.run([folder / "bin/pip", "install", "-qq", *PACKAGES, *pins], check=True)
    (folder / "kinto.ini").write_text(
        CONFIGURATION.format(url=url.replace("postgresql:", "postgresql+psycopg2:"))
    )
    (folder / "app.py").write_text("from pyramid.paster import get_app\napp = get_app('kinto.ini')")
    options = {"cwd": folder, "env": clean_environment(), "stderr": subprocess.DEVNULL}
    migrate = (
        "import kinto.core.scripts as s, pyramid.paster as p; s.migrate(p.bootstrap('kinto.ini'))"
    )
    subprocess.run([folder / "bin/python", "-c", migrate], check=True, **options)
    bench.stack.enter_context(running(granian(folder / "bin", "app:app", port), port, **options))

    base = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=base, trust_env=False, auth=("owner", "x"), timeout=60) as http:
        http.put(BUCKET).raise_for_status()
        everyone = {"read": ["system.Everyone"], "record:create": ["system.Everyone"]}
        for name in [*collections, "posted"]:
            http.put(
                f"{BUCKET}/collections/{name}", json={"permissions": everyone}
            ).raise_for_status()
    _insert(url, collections)
    return base


def granian(programs, application, port):
    # As many threads as `serve` has for reads.
    options = ["--interface", "wsgi", "--blocking-threads", 4, "--workers-kill-timeout", 2]
    return [programs / "granian", *options, "--port", port, application]


def _insert(url, collections):
    with psycopg.connect(url, autocommit=True) as database:
        # Its trigger would only confirm these timestamps, slowly.
        database.execute("SET session_replication_role = replica")
        columns = "id, parent_id, resource_name, last_modified, data, deleted"
        with database.cursor().copy(f"COPY objects ({columns}) FROM STDIN") as copy:
            for name, items in collections.items():
                for n, item in enumerate(items):
                    at = datetime.fromtimestamp(0, UTC) + timedelta(
                        milliseconds=FIRST_TIMESTAMP + n
                    )
                    data = json.dumps({key: value for key, value in item.items() if key != "id"})
                    parent = f"/buckets/b/collections/{name}"
                    copy.write_row((f"{item['id']}-{n}", parent, "record", at, data, False))
        database.execute("VACUUM ANALYZE")


def records(collection):
    return f"{BUCKET}/collections/{collection}/records"


def since(collection, n, limit):
    return f"{records(collection)}?_since={FIRST_TIMESTAMP + n}&_sort=last_modified&_limit={limit}"


def spread(collection, count, limit):
    return [since(collection, random.randrange(count - limit), limit) for _ in range(2000)]
