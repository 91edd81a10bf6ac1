"""Handlers that are tasks: Celery with two workers on Redis, and django-tasks-db."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.docs import code_blocks
from tests.support.project import manual
from tests.support.services import redis_server
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.libraries

APP = """# mysite/__init__.py
import os
from celery import Celery
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
app = Celery("mysite", broker="redis://127.0.0.1:%d/0", include=["shop.tasks"])
app.conf.task_publish_retry = False
"""
DATABASE_TASK = """# shop/tasks.py
from django_tasks import task

@task
def make_pdf(event):
    print("A PDF for", event.get("record"), flush=True)
"""
TASKS = """
INSTALLED_APPS += ["django_tasks", "django_tasks_db"]
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
"""
# It kills its process once, when the fifth task has been enqueued and not yet committed.
DYING = """# shop/feeds.py
import os, signal
from changes.subscriptions import leases, tasks
leases.LEASE, leases.RENEW_SECONDS, enqueue = 500_000, 0.1, tasks.enqueue

def dying(task, event):
    enqueue(task, event)
    if event["data"]["id"] == 5 and not os.path.exists("killed"):
        open("killed", "w").close(), os.kill(os.getpid(), signal.SIGKILL)
tasks.enqueue = dying
"""
ORDERS = """
from django.contrib.auth.models import User
from shop.models import Order
Order.objects.bulk_create(Order(customer=it) for it in [User.objects.create()] * 20)
Order.objects.update(status="paid")
"""
_, CELERY_TASK, HANDLER = code_blocks("engine/handlers.md", "python")
ONCE = ("subscription", "run", "pdfs", "--once")


def set_up(project, *blocks):
    project.add([*manual(), *blocks, HANDLER, DYING]).run("makemigrations", "shop")
    project.run("migrate"), project.python(ORDERS)


@contextmanager
def working(project, *command):
    options = {"cwd": project.folder, "env": project.environment, "stderr": subprocess.STDOUT}
    with (
        (project.folder / "work").open("a") as log,
        subprocess.Popen([sys.executable, *command], stdout=log, **options) as process,
    ):
        try:
            yield
        finally:
            process.kill()


def made(project):
    lines = (project.folder / "work").read_text().splitlines()
    # A queue on PostgreSQL may reorder the record's keys.
    found = (re.search(r"'id': '(\d+)'", line) for line in lines if "'shop.order'" in line)
    return sorted(int(it[1]) for it in found)


def test_celery_gets_each_event_though_the_broker_was_down_and_upkeep_is_killed(project, tmp_path):
    set_up(project, APP % (port := free_port()), CELERY_TASK)
    [it] = json.loads(project.run(*ONCE, check=False).stdout)["subscriptions"]
    assert (it["state"], it["failed_deliveries"], it["target"]) == (
        "failing",
        0,
        "shop.tasks.make_pdf",
    )
    worker = ["-m", "celery", "-A", "mysite:app", "worker", "-P", "solo", "--without-mingle", "-n"]
    with redis_server(tmp_path, port=port), ExitStack() as stack:
        for name in "ab":
            stack.enter_context(working(project, *worker, name))
        assert project.run(*ONCE, check=False).returncode == -9
        project.run(*ONCE)
        eventually(lambda: made(project) == sorted([*range(1, 21), 5]), 60)


def test_a_database_backend_gets_each_event_exactly_once(project):
    project.configure(TASKS), set_up(project, DATABASE_TASK)
    assert project.run(*ONCE, check=False).returncode == -9
    project.run(*ONCE)
    count = "from django_tasks_db.models import DBTaskResult; print(DBTaskResult.objects.count())"
    assert project.python(count) == 20
    with working(project, "manage.py", "db_worker", "--no-reload", "--no-startup-delay"):
        eventually(lambda: made(project) == [*range(1, 21)], 60)
