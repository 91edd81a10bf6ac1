"""A project with 30 feeds, 200 models and 50 subscriptions: idling, latency, migrate and flush."""

import time

from tests.benchmarks import healing
from tests.benchmarks.bench import say
from tests.benchmarks.subscriptions import idle, latency, upkeep
from tests.support.project import Project

FEEDS, MODELS, SUBSCRIPTIONS = 30, 200, 50
NAMES = ["Order", *(f"Model{n}" for n in range(1, MODELS))]
MODEL = "class {}(models.Model):\n    customer = models.IntegerField(default=0)\n"
DECLARATIONS = f"""
import time
from django.apps import apps
from rest_framework.permissions import AllowAny
from changes.feeds import Change, Feed

def describe(record, change):
    return Change(change, data={{"id": record.pk, "customer": record.customer}})

def timed(events):
    now = time.time()
    with open("arrived", "a") as file:
        file.writelines(f"{{event['data']['id']}} {{now}}\\n" for event in events)

feeds = [Feed(f"feed{{n}}", snapshot=True, permission_classes=[AllowAny]) for n in range({FEEDS})]
for n, model in enumerate(apps.get_app_config("shop").get_models()):
    feeds[n % {FEEDS}].track(model)(describe)
feeds[0].subscribe("timed")(timed)
for n in range(1, {SUBSCRIPTIONS}):
    feeds[n % {FEEDS}].subscribe(f"function{{n}}")(lambda events: None)
"""
FLUSH = """
import json, time
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext, setup_test_environment
setup_test_environment()
for _ in range(3):
    with CaptureQueriesContext(connection) as queries:
        started = time.perf_counter()
        call_command("flush", interactive=False, verbosity=0)
print(json.dumps(f"{len(queries)} statements, {time.perf_counter() - started:.2f} s"))
"""


def migrate_seconds(project):
    def once():
        started = time.perf_counter()
        project.run("migrate")
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def untracked(folder, database_url):
    project = Project(folder, database_url)
    project.configure("DEBUG = False")
    project.append("shop/models.py", "from django.db import models")
    project.append("shop/models.py", "\n".join(map(MODEL.format, NAMES)))
    project.run("makemigrations", "shop")
    project.run("migrate")
    return project


def track(project):
    project.add([healing.SETTINGS])
    project.append("shop/feeds.py", DECLARATIONS)
    project.run("migrate")


def run(bench):
    project = untracked(bench.folder / "project", bench.database())
    bare, bare_flush = migrate_seconds(project), project.python(FLUSH)
    track(project)
    added = migrate_seconds(project) - bare
    say("migrate with nothing to do", f"{bare:.1f} s, and the feeds add {added:.1f} s")
    with upkeep(project) as process:
        say("Idle upkeep", idle(bench, process))
        say("Commit to function", latency(project, max(50, bench.scaled(500)), 0.2))
    say("flush in a test", f"{project.python(FLUSH)}; untracked, {bare_flush}")
