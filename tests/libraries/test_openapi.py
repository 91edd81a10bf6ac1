"""A feed in a project's own OpenAPI document, and a client that is generated from that."""

import json
import subprocess
import sys

import pytest

from tests.support.docs import code_blocks
from tests.support.environment import ROOT
from tests.support.project import manual
from tests.support.services import running
from tests.support.waiting import free_port

pytestmark = pytest.mark.libraries

GENERATOR = ROOT / ".venv/generator/bin"
SETTINGS = """
INSTALLED_APPS += ["drf_spectacular"]
REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}
SPECTACULAR_SETTINGS = {"OAS_VERSION": %r}
"""
RECORDS = """
from django.contrib.auth.models import User
from shop.feeds import orders
from shop.models import Invoice, Order
staff = User.objects.create_superuser("staff", "s@example.com", "p")
Order.objects.create(customer=staff).delete()
orders.forget(Order, 1)
Order.objects.create(customer=staff)
Invoice.objects.create(customer=staff, total=9).lines.create(sku="pen")
"""
READ = """
import json, sys
from feed_client import AuthenticatedClient
from feed_client.api.orders import orders_changes_retrieve as changes
login = {"token": "c3RhZmY6cA==", "prefix": "Basic"}
client = AuthenticatedClient(sys.argv[1], httpx_args={"trust_env": False}, **login)
page = changes.sync(client=client, limit=50)
*_, invoice, line = page.events
scoped = changes.sync(client=client, customer=["1", "2"])
expired = changes.sync(client=client, cursor=scoped.next_cursor, customer=["1", "3"])
types = [type(it).__name__ for it in page.events]
print(json.dumps([types, invoice.data.lines[0].sku, line.data.total, expired.code]))
"""


@pytest.mark.parametrize("version", ["3.0.3", "3.1.0"])
def test_a_generated_client_reads_the_feed(project, version):
    project.add([*manual(), *code_blocks("engine/publishing.md", "python")]).configure(
        SETTINGS % version
    )
    project.run("makemigrations", "shop"), project.run("migrate"), project.python(RECORDS)
    project.run("spectacular", "--validate", "--fail-on-warn", "--file", "schema.yml")
    options = ["--path", "schema.yml", "--meta", "none", "--output-path", "feed_client"]
    here = {"cwd": project.folder, "env": {"PATH": str(GENERATOR)}, "check": True}
    subprocess.run(
        [GENERATOR / "openapi-python-client", "generate", "--fail-on-warning", *options], **here
    )
    server = [sys.executable, "manage.py", "runserver", "--noreload", port := free_port()]
    with running(server, port, cwd=project.folder, env=project.environment):
        command = [GENERATOR / "python", "-c", READ, f"http://127.0.0.1:{port}"]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, **here).stdout)
    types = ["FeedEvent", "FeedEvent", "OrdersOrderEvent", "OrdersInvoiceEvent", "OrdersLineEvent"]
    assert found == [types, "pen", "9.00", "cursor_expired"]
