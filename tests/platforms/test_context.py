"""The project of docs/engine/history.md, under real servers and in a browser."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.api import postgres_only
from tests.support.docs import code_blocks
from tests.support.project import Project, manual
from tests.support.services import running
from tests.support.streams import browser_page
from tests.support.waiting import free_port

USERS = """
from django.contrib.auth.models import User
from shop.models import Order
for name in "abcd":
    User.objects.create_superuser(name, password="p")
Order.objects.create(customer_id=1)
"""
VIEWS = """# mysite/urls.py
import asyncio
from contextlib import suppress
from django.db import connection, transaction
from django.http import HttpResponse
from rest_framework.decorators import api_view
from shop.models import Order

@api_view(["POST"])
def plain(request, text):
    with suppress(KeyError), transaction.atomic():
        Order.objects.create(customer_id=1, status="undone")
        raise KeyError
    with transaction.atomic():
        Order.objects.bulk_create([Order(customer_id=1, status=text)])
    insert = "INSERT INTO shop_order (customer_id, status) VALUES (1, %s)"
    connection.cursor().executemany(insert, [[text]])
    return HttpResponse()

async def awaiting(request, text):
    for _ in range(2):
        await asyncio.sleep(0.005)
        await Order.objects.acreate(customer_id=1, status=text)
    return HttpResponse()

urlpatterns += [path("plain/<text>", plain, name="plain"), path("async/<text>", awaiting)]
"""
BARE_WRITE = "from shop.models import Order; Order.objects.create(customer_id=1, status='')"
CONTEXTS = """
import json
from shop.feeds import orders
from shop.models import Order
created = [orders.history(Order, it.pk)[0] for it in Order.objects.all()]
print(json.dumps([[it["data"]["status"], it["context"]] for it in created]))
"""
SERVERS = {
    "wsgi": ["manage.py", "runserver", "--noreload"],
    "asgi": ["-m", "uvicorn", "mysite.asgi:application", "--port"],
}


def set_up(project):
    project.add([*manual(), *code_blocks("engine/history.md", "python"), VIEWS])
    project.run("makemigrations", "shop"), project.run("migrate")
    project.python(USERS)
    return project


@contextmanager
def serving(project, kind="wsgi"):
    command = [sys.executable, *SERVERS[kind], port := free_port()]
    with running(command, port, cwd=project.folder, env=project.environment):
        yield f"http://127.0.0.1:{port}"


def check_requests(project, kind):
    with (
        serving(project, kind) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):

        def ask(number):
            text, user = f"r{number}", ("abcd"[number % 4], "p")
            method, path = ("POST", "plain") if number % 3 else ("GET", "async")
            response = http.request(
                method, f"/{path}/{text}", auth=user, headers={"X-Request-ID": text}
            )
            assert response.status_code == 200

        with ThreadPoolExecutor(6) as pool:
            bare = pool.submit(project.python, BARE_WRITE)
            list(pool.map(ask, range(60))), bare.result()
    project.python(BARE_WRITE)
    found = project.python(CONTEXTS)
    assert len(found) == 123
    for text, context in found:
        context.pop("transaction", None)
        expected = {}
        if text.startswith("r"):
            number = int(text[1:])
            expected = {
                "request_id": text,
                "method": "POST",
                "view": "plain",
                "user": number % 4 + 1,
            }
            if not number % 3:
                expected |= {"method": "GET", "view": "mysite.urls.awaiting", "user": None}
        assert context == expected


@pytest.mark.parametrize("kind", SERVERS)
def test_no_event_has_another_requests_context(project, kind):
    project.configure("DATABASES['default']['CONN_MAX_AGE'] = None" * (kind == "wsgi"))
    check_requests(set_up(project), kind)


@pytest.mark.parametrize("binding", [False, True], ids=["client binding", "server binding"])
def test_nor_behind_pgbouncer(server, tmp_path, binding):
    with ExitStack() as stack:
        project = Project(tmp_path, stack.enter_context(server.pooler()))
        project.configure(f"DATABASES['default']['OPTIONS'] = {{'server_side_binding': {binding}}}")
        check_requests(set_up(project), "asgi")


ROUND_TRIPS = """
import json, os, tempfile
from contextlib import nullcontext
from django.db import connection
from changes.context import context
from shop.models import Order
order, counts = Order.objects.get(), []
for block in (nullcontext(), context(job="x")):
    with tempfile.NamedTemporaryFile() as trace, block:
        connection.connection.pgconn.trace(trace.fileno())
        order.save()
        connection.connection.pgconn.untrace()
        counts.append(open(trace.name).read().count("ReadyForQuery"))
print(json.dumps(counts))
"""


@postgres_only
def test_a_context_adds_no_round_trip(project):
    assert set_up(project).python(ROUND_TRIPS) == [1, 1]


SESSION = """
import doctest
session = doctest.DocTestParser().get_doctest(%r, {}, "the shell", None, 0)
assert doctest.DocTestRunner().run(session).failed == 0
"""
MANY = """
from django.contrib.auth.models import User
from shop.models import Order
User.objects.create_user("clerk", password="p", is_staff=True)
for number in range(48):
    Order.objects.update(status=f"<b>{number}")
"""


def test_the_history_page_says_who_changed_what(project):
    set_up(project).python(SESSION % code_blocks("engine/history.md", "pycon")[0])
    with (
        serving(project) as url,
        browser_page(base_url=url, viewport={"width": 960, "height": 620}) as page,
    ):
        page.goto("/admin/shop/order/1/change/")
        page.get_by_label("Username").fill("b"), page.get_by_label("Password").fill("p")
        page.get_by_role("button", name="Log in").click()
        page.get_by_label("Status").fill("shipped")
        page.get_by_role("button", name="Save and continue editing").click()
        page.get_by_role("link", name="History").click()
        changes = page.locator(".change")
        expect(changes.locator("h2")).to_contain_text(
            ["Updated by b, 20", "Updated by no known", "Created"]
        )
        expect(changes.first.locator("th, td")).to_have_text(
            ["Field", "Before", "After", "status", "paid", "shipped"]
        )
        expect(changes.nth(1)).to_contain_text("job: import")
        if path := os.environ.get("SCREENSHOT"):
            page.screenshot(path=path)

        project.python(MANY)
        page.set_viewport_size({"width": 375, "height": 700}), page.reload()
        expect(changes.first.locator("td")).to_have_text(["<b>46", "<b>47"])
        expect(changes.last.locator("td")).to_have_text(["new", "paid"])
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        page.get_by_role("link", name="Older").click()
        expect(changes).to_have_count(1)

        page.context.clear_cookies(), page.reload()
        page.get_by_label("Username").fill("clerk"), page.get_by_label("Password").fill("p")
        page.get_by_role("button", name="Log in").click()
        expect(page.locator("body")).to_contain_text("403 Forbidden")
