"""Runs the code of docs/own-models.md in a new project that installs only `changes`."""

import json
import subprocess
import sys

from tests.support.databases import new_database
from tests.support.docs import code_blocks
from tests.support.environment import POSTGRES_URL, ROOT, clean_environment

BEFORE_THE_FEED = """
from django.contrib.auth.models import User
from shop.models import Order
for name in ("first", "second"):
    Order.objects.create(customer=User.objects.create_user(name))
"""
AFTER = """
import json, sys
from django.contrib.auth.models import User
from django.test import Client
from shop.bulk import ship
from shop.models import Order
ship([1])
Order.objects.get(pk=1).delete()

def ask(user, path):
    client = Client(SERVER_NAME="localhost")
    if user:
        client.force_login(user)
    response = client.get(path)
    if response.status_code != 200 or "admin" in path:
        return response.status_code
    return [f"{e['event_type']} {e['data']['id']}" for e in response.json()["events"]]

staff, first = User.objects.create_superuser("staff"), User.objects.get(pk=1)
print(json.dumps({
    "staff": ask(staff, "/orders/changes?wait=50"),
    "own": ask(first, "/orders/changes?customer=1"),
    "refused": [ask(first, "/orders/changes" + query) for query in ("", "?customer=2", "?customer=2&customer=1")],
    "anonymous": ask(None, "/orders/changes?customer=None"),
    "admin": [ask(staff, "/admin/changes/" + page) for page in ("event/", "event/status/", "event/1/change/", "epoch/do/rotate/")],
    "imported": sorted({"feedsite", "notes"} & set(sys.modules)),
}))
"""


def test_the_page_works_as_written(tmp_path):
    def django(*arguments):
        program = ["manage.py"] if (tmp_path / "manage.py").exists() else ["-m", "django"]
        done = subprocess.run(
            [sys.executable, *program, *arguments],
            cwd=tmp_path,
            env=clean_environment(PYTHONPATH=ROOT),
            capture_output=True,
            text=True,
        )
        assert (done.returncode, "WARNINGS" in done.stderr) == (0, False), done.stderr
        return done.stdout

    def append(name, code):
        with (tmp_path / name).open("a") as file:
            file.write(f"\n{code}\n")

    models, *blocks = code_blocks("own-models.md", "python")
    django("startproject", "mysite", ".")
    django("startapp", "shop")
    append("shop/models.py", models)
    append("mysite/settings.py", "INSTALLED_APPS += ['shop']")
    with new_database(POSTGRES_URL) as url:
        if url:
            parse = f"__import__('dj_database_url').parse({url!r})"
            append("mysite/settings.py", f"DATABASES['default'] = {parse}")
        django("makemigrations", "shop")
        django("migrate")
        django("shell", "--command", BEFORE_THE_FEED)

        for block in blocks:
            code = block.partition("# On SQLite only")[0] if url else block
            append(block.split()[1], code)
        django("migrate")
        assert json.loads(django("shell", "--no-imports", "--command", AFTER)) == {
            "staff": ["order.created 1", "order.created 2", "order.updated 1", "order.deleted 1"],
            "own": ["order.created 1", "order.updated 1", "order.deleted 1"],
            "refused": [403, 403, 400],
            "anonymous": 403,
            "admin": [200] * 4,
            "imported": [],
        }
        assert "agree" in django("verify_feed")
