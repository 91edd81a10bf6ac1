"""What a feed costs a project's writes, beside its peers."""

from tests.benchmarks.bench import say
from tests.support.project import Project

PEERS = ["django-pghistory==3.9.2", "django-simple-history==3.13.0"]
MODELS = """# shop/models.py
import pghistory
from django.db import connection, models
from simple_history.models import HistoricalRecords

class Base(models.Model):
    customer = models.IntegerField()
    status = models.CharField(max_length=20, default="new")
    total = models.DecimalField(max_digits=9, decimal_places=2, default=5)
    placed = models.DateTimeField(auto_now_add=True)
    class Meta:
        abstract = True

class Untracked(Base): pass
class Order(Base): pass
class Signalled(Base): pass
class SimpleHistory(Base):
    history = HistoricalRecords()
if connection.vendor == "postgresql":
    @pghistory.track(pghistory.InsertEvent(), pghistory.UpdateEvent(), pghistory.DeleteEvent())
    class PgHistory(Base): pass
"""
FEED = """# shop/feeds.py
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed
from shop.models import Order, Signalled

orders = Feed("orders", scopes=["customer"], permission_classes=[AllowAny])

@orders.track(Order)
def describe(order, change):
    data = {"id": order.pk, "status": order.status, "total": order.total}
    return Change(f"order.{change}", data, scopes={"customer": [order.customer]})

orders.track(Signalled, in_transaction=True)(describe)
"""
URLS = """# mysite/urls.py
from shop.feeds import orders
urlpatterns += [path("changes", orders.as_view())]
"""
SETTINGS = """# mysite/settings.py
DEBUG = False
INSTALLED_APPS += ["changes", "simple_history"]
DATABASES["default"]["CONN_MAX_AGE"] = None
CHANGES_STATE_DIR = BASE_DIR / "feed-state"
if "postgresql" in DATABASES["default"]["ENGINE"]:
    INSTALLED_APPS += ["pghistory", "pgtrigger"]
# On SQLite only:
DATABASES["default"]["OPTIONS"] = {
    "transaction_mode": "IMMEDIATE",
    "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
}
"""
COSTS = """
import json, statistics, time
import pghistory
from django.db import transaction
from changes.context import context
from changes.log.numbering import number_all
from changes.models import OutboxRow
from shop import feeds, models

def each(times, write):
    started = time.perf_counter()
    for _ in range(times):
        write()
    return (time.perf_counter() - started) / times * 1000

def in_one_transaction(write):
    with transaction.atomic():
        return each(300, write)

found, values = {}, map(str, range(10**9))
names = ["Untracked", "Order", "Signalled", "PgHistory", "SimpleHistory"]
for round in range(rounds := %d):
    for name in filter(models.__dict__.get, names):
        model = getattr(models, name)
        if not round:
            model.objects.bulk_create(model(customer=n %% 100) for n in range(10_000))
        record, made = model.objects.first(), []
        def save():
            record.status = next(values)
            record.save()
        cases = {
            "save(), committed": lambda: each(300, save),
            "create(), committed": lambda: each(
                300, lambda: made.append(model.objects.create(customer=1))
            ),
            "delete(), committed": lambda: each(300, lambda: made.pop().delete()),
            "save() in an open transaction": lambda: in_one_transaction(save),
            "update() of one row, committed": lambda: each(
                300, lambda: model.objects.filter(pk=record.pk).update(status=next(values))
            ),
            "update() of 10,000 rows, committed": lambda: each(
                1, lambda: model.objects.update(status=next(values))
            ),
        }
        for case, measure in cases.items():
            found.setdefault(case, {}).setdefault(name, []).append(measure())
            count = OutboxRow.objects.count()
            numbered = each(1, lambda: number_all(feeds.orders))
            if name == "Order" and case.startswith(("save(), ", "update() of 10,000")):
                later = found.setdefault(f"numbering one event of {case.split(', ')[0]}", {})
                later.setdefault(name, []).append(numbered / count)
# Last, since the first context wraps Django's cursor. Each save is a request's only write.
for round in range(rounds):
    for name in ("Untracked", "Order", "PgHistory"):
        using = pghistory.context if name == "PgHistory" else context
        if model := getattr(models, name, None):
            record = model.objects.first()
            def save():
                with using(user=5, method="POST", view="orders", request_id=next(values)):
                    record.status = next(values)
                    record.save()
            case = found.setdefault("save() with a context, committed", {})
            case.setdefault(name, []).append(each(300, save))
            number_all(feeds.orders)
if hasattr(models, "PgHistory"):
    assert models.PgHistoryEvent.objects.count() > 10_000
medians = {c: {n: statistics.median(ms) for n, ms in by.items()} for c, by in found.items()}
print(json.dumps(medians))
"""
LABELS = {
    "Order": "feed",
    "Signalled": "in_transaction",
    "PgHistory": "pghistory",
    "SimpleHistory": "simple-history",
}


def project(bench, python, url):
    made = Project(bench.folder / f"project{next(bench.numbers)}", url, python)
    made.add([MODELS, SETTINGS]).run("makemigrations", "shop")
    made.run("migrate")
    made.add([FEED, URLS]).run("migrate")
    return made


def costs(bench, python, name, url):
    for case, times in project(bench, python, url).python(COSTS % bench.scaled(7)).items():
        each = [f"{LABELS.get(model, 'untracked')} {ms:.2f}" for model, ms in times.items()]
        peer = "PgHistory" if url else "Untracked"
        ratio = f": {times['Order'] / times[peer]:.2f} times {peer}" if peer in times else ""
        say(f"{name}: {case}", f"{', '.join(each)} ms{ratio}")


def environment(bench):
    packages = [*PEERS, "./changes", "psycopg[binary,pool]", "uvicorn"]
    return bench.environment("peers", *packages) / "python"


def run(bench):
    python = environment(bench)
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        costs(bench, python, name, database())
