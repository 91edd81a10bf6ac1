"""`feed.mirror` to OpenSearch and PostgreSQL, beside bare loads and two peers."""

import json
import subprocess
import time
from statistics import median
from urllib.parse import urlsplit

import httpx
import psycopg

from tests.benchmarks.bench import say
from tests.support.databases import new_database
from tests.support.environment import clean_environment
from tests.support.opensearch import installed, opensearch
from tests.support.postgres import cluster
from tests.support.programs import program
from tests.support.project import Project
from tests.support.services import running
from tests.support.waiting import free_port

FIELDS = ["id", "customer", "status", "total", "note"]
TYPES = ["long", "long", "keyword", "double", "text"]
MODELS = """# shop/models.py
from django.db import models

class Base(models.Model):
    customer = models.IntegerField()
    status = models.CharField(max_length=20)
    total = models.FloatField()
    note = models.TextField()
    class Meta:
        abstract = True

class Order(Base): pass
class Untracked(Base): pass
class Synced(Base): pass
class Report(Base): pass
class BareReport(Base): pass
"""
SETTINGS = """# mysite/settings.py
DEBUG = False
INSTALLED_APPS += ["changes", "django_opensearch_dsl"]
CHANGES_STATE_DIR = BASE_DIR / "feed-state"
OPENSEARCH_DSL = {{"default": {{"hosts": {search!r}, "timeout": 600}}}}
"""
ROWS = """INSERT INTO shop_{} (customer, status, total, note)
    SELECT n %% 1000, 'new', n / 4.0, 'Leave parcel ' || md5(n::text) || repeat(' by the door', 12)
    FROM generate_series(1, %s) AS n"""
FEED = """# shop/feeds.py
from rest_framework.permissions import AllowAny
from changes.feeds import Feed
from shop.models import Order, Report

orders = Feed("orders", snapshot=True, permission_classes=[AllowAny])
orders.publish(Order, {fields!r})
orders.mirror("report", Report)
orders.mirror("table", {table!r})
"""
DOCUMENTS = f"""# shop/documents.py
from django_opensearch_dsl import Document, fields
from django_opensearch_dsl.registries import registry
from shop.models import Untracked

@registry.register_document
class OrderDocument(Document):
    status = fields.KeywordField()
    class Index:
        name = "bench-dsl"
    class Django:
        model = Untracked
        fields = {[it for it in FIELDS if it != "status"]!r}
"""
PRELUDE = f"""
import io, json, time, orjson, psycopg
from django.core.management import call_command
from opensearchpy.connection.connections import get_connection
from changes.log.numbering import number_all
from changes.management.commands import subscription
from shop import feeds
from shop.documents import OrderDocument
from shop.models import BareReport, Order, Report, Untracked

search = get_connection()

def timed(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started

def mirror(name):
    call_command("subscription", "run", name, "--once", stdout=io.StringIO())

def bodies(**changes):
    rows = Untracked.objects.values(*{FIELDS!r})
    lines = [
        b'{{"index":{{"_id":"shop.order:%d"}}}}\\n%s\\n' % (it["id"], orjson.dumps(it | changes))
        for it in rows
    ]
    return [b"".join(lines[at : at + 2000]) for at in range(0, len(lines), 2000)]

def bare_bulk(bodies):
    for body in bodies:
        assert not search.bulk(index="bench-bare", body=body, filter_path="errors")["errors"]
    search.indices.refresh(index="bench-bare")

def dsl():
    document = OrderDocument()
    document.update(document.get_indexing_queryset(), "index", refresh=False, parallel=True)
    search.indices.refresh(index="bench-dsl")
"""
FILL_TABLE = """
def bare():
    with psycopg.connect({source!r}) as source, psycopg.connect({target!r}) as target:
        target.execute("CREATE TABLE bare (type text, id text, data jsonb, PRIMARY KEY (type, id))")
        rows = source.cursor("rows")
        rows.itersize = 2000
        rows.execute("SELECT 'shop.order', id::text, to_json(it)::text FROM shop_untracked AS it")
        with target.cursor().copy("COPY bare FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

with psycopg.connect({target!r}) as target:
    target.execute("DROP TABLE IF EXISTS bare, records, records__mirror, records__rebuild")
print(json.dumps({{"ours": timed(lambda: mirror("table")), "a bare read and COPY": timed(bare)}}))
"""
FILL_MODEL = f"""
from django.db import connection
connection.cursor().execute("TRUNCATE shop_report, shop_barereport")
rows = list(Untracked.objects.values(*{FIELDS!r}))
bare = lambda: BareReport.objects.bulk_create((BareReport(**it) for it in rows), 2000)
print(json.dumps({{"ours": timed(lambda: mirror("report")), "bulk_create": timed(bare)}}))
assert Report.objects.count() == len(rows)
"""
FILL_INDEX = """
unrefreshed = {"index": "bench-bare", "body": {"settings": {"refresh_interval": "-1"}}}
ready = bodies()
times = {
    "ours": timed(lambda: mirror("search")),
    "a bare bulk load": timed(lambda: (search.indices.create(**unrefreshed), bare_bulk(ready))),
    "django-opensearch-dsl": timed(lambda: (OrderDocument._index.create(), dsl())),
}
search.indices.put_settings(index="bench-bare", body={"refresh_interval": None})
print(json.dumps(times))
"""
UPDATE = """
ready = bodies(status={status!r})
Order.objects.update(status={status!r})
times = {{"ours": timed(lambda: mirror("search"))}}
times["a bare bulk load"] = timed(lambda: bare_bulk(ready))
Untracked.objects.update(status={status!r})
times["django-opensearch-dsl, told to index all again"] = timed(dsl)
Order.objects.update(status="again")
number_all(feeds.orders)
made = {{"ours": timed(lambda: mirror("search")), "a bare bulk load": times["a bare bulk load"]}}
print(json.dumps([times, made]))
"""


class PGSync:
    def __init__(self, bench, database, search):
        self.programs, self.folder = bench.folder / "pgsync/bin", bench.folder
        # It cannot share our pinned versions.
        bench.environment("pgsync", "pip")
        subprocess.run([self.programs / "pip", "install", "-qqq", "pgsync==7.3.0"], check=True)
        redis, url = free_port(), urlsplit(database)
        options = ["--bind", "127.0.0.1", "--port", redis, "--save", ""]
        bench.stack.enter_context(running([program("redis-server"), *options], redis))
        self.environment = clean_environment(
            PG_HOST=url.hostname,
            PG_PORT=url.port,
            PG_USER=url.username,
            OPENSEARCH=True,
            ELASTICSEARCH_URL=search,
            ELASTICSEARCH_TIMEOUT=600,
            REDIS_HOST="127.0.0.1",
            REDIS_PORT=redis,
            LOG_LEVEL="ERROR",
        )
        nodes = {"table": "shop_synced", "columns": FIELDS}
        schema = [{"database": url.path[1:], "index": "bench-pgsync", "nodes": nodes}]
        (self.folder / "schema.json").write_text(json.dumps(schema))

    def run(self, name, *options):
        started = time.perf_counter()
        command = [self.programs / name, "--config", "schema.json", *options]
        done = subprocess.run(command, cwd=self.folder, env=self.environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return time.perf_counter() - started

    def sync(self):
        """Less the time of a run that has nothing to do, since the others' start is not timed."""
        return self.run("pgsync") - self.run("pgsync")


def report(case, rounds):
    times = {name: median(it[name] for it in rounds) for name in rounds[0]}
    ours = times.pop("ours")
    say(case, f"{ours:.2f} s")
    for name, seconds in times.items():
        say(f"  {name}", f"{seconds:.2f} s: ours takes {ours / seconds:.2f} times that")


def run(bench):
    count, enter = bench.scaled(100_000), bench.stack.enter_context
    # PGSync needs logical replication, so all get such a server.
    server = enter(cluster(durable=True, settings=["wal_level=logical"]))
    source, target = enter(new_database(server.url)), enter(new_database(server.url))
    search = enter(opensearch("-Xms1g -Xmx1g", "100mb")) if installed() else ""
    packages = ["./changes[postgresql,opensearch]", "django-opensearch-dsl==0.8.0"]
    python = bench.environment("ours", *packages) / "python"
    project = Project(bench.folder / "project", source, python)
    project.add([MODELS, SETTINGS.format(search=search or "127.0.0.1"), DOCUMENTS])
    project.run("makemigrations", "shop")
    project.run("migrate")
    with psycopg.connect(source, autocommit=True) as db:
        for table in ("order", "untracked", "synced"):
            db.execute(ROWS.format(table), [count])
        project.add([FEED.format(fields=FIELDS, table=target)])
        if search:
            project.append(
                "shop/feeds.py", f"orders.mirror('search', 'opensearch+{search}/bench-ours')"
            )
        project.run("migrate")
        db.execute("VACUUM ANALYZE")

        code = PRELUDE + FILL_TABLE.format(source=source, target=target)
        report(f"Filling a table with {count:,} rows", [project.python(code) for _ in range(3)])
        with psycopg.connect(target) as copy:
            assert copy.execute("SELECT count(*) FROM records").fetchone() == (count,)
        report("Filling a model's table", [project.python(PRELUDE + FILL_MODEL) for _ in range(3)])
        if search:
            indexes(bench, project, db, search, count)
        else:
            say("OpenSearch", "not measured: set OPENSEARCH_HOME, as docs/development.md says")


def indexes(bench, project, db, search, count):
    http = bench.stack.enter_context(httpx.Client(base_url=search, trust_env=False, timeout=600))
    properties = {name: {"type": type} for name, type in zip(FIELDS, TYPES, strict=True)}
    template = {"index_patterns": ["bench-*"], "template": {"mappings": {"properties": properties}}}
    http.put("/_index_template/bench", json=template).raise_for_status()
    pgsync, fills, updates = PGSync(bench, project.database_url, search), [], []

    def check(status, *names):
        """A fast wrong answer must not count."""
        http.post("/bench-*/_refresh")
        for name in names:
            assert http.get(f"/bench-{name}/_count?q=status:{status}").json()["count"] == count, (
                name
            )

    # The first round only warms the server up.
    for round in range(1 + bench.scaled(3)):
        http.delete("/bench-*").raise_for_status()
        fills.append(project.python(PRELUDE + FILL_INDEX))
        check("*", "ours", "bare", "dsl")
        updates.append(project.python(PRELUDE + UPDATE.format(status=f"round{round}")))
        check(f"round{round}", "bare", "dsl")
        check("again", "ours")
    # Once only, since its update takes minutes.
    pgsync.run("bootstrap")
    filled = {"PGSync": pgsync.sync()}
    db.execute("UPDATE shop_synced SET status = 'paid'")
    updated = {"PGSync": pgsync.sync()}
    check("paid", "pgsync")
    pgsync.run("bootstrap", "--teardown")
    report(f"Filling an index with {count:,} documents", [it | filled for it in fills[1:]])
    report("One update() of all, from its commit", [it | updated for it, _ in updates[1:]])
    report("The same, once its events are made", [it for _, it in updates[1:]])
