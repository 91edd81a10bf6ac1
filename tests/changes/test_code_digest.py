"""A function counts as changed when the project's code that it uses has changed, in any file."""

import itertools
import subprocess
import sys

import pytest

from changes.utils.code_digest import code_digest
from tests.changes.modules import imported
from tests.support.environment import ROOT, clean_environment

FILES = {
    "models": """
from django.db import models

class Named:
    def label(self): return "label"

class Customer(Named, models.Model):
    name = models.TextField(help_text="help")
    def __str__(self): return "text"
    def unused(self): return "unused method"

class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    state = models.TextField(choices=[("a", "choice")])
    @property
    def total(self): return "property"
""",
    "serializers": """
from rest_framework import serializers
from .models import Order
from shop import constants

class OrderSerializer(serializers.ModelSerializer):
    who = serializers.CharField(source="customer.label", max_length=constants.LONGEST)
    class Meta:
        model, fields = Order, ["total", "who", "field"]

class Other(serializers.Serializer): "unused serializer".upper()
""",
    "constants": "LONGEST = len('constant')\nOTHER = 'unused constant'",
    "late": "def late(): return 'local import'",
    "starred": "def starred(): return 'star'",
    "decorators": """
import functools
def redacted(name):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(order, change): return function(order, change) or "wrapper"
        return wrapper
    return decorate
""",
    "feeds": """
from django.db.models import Prefetch
from django.utils.timezone import now
from changes.feeds import Feed
from shop.decorators import redacted
from shop.models import Customer, Order
from shop.serializers import OrderSerializer as Serializer
from shop.starred import *

feed = Feed("orders", permission_classes=["permission"])
chosen = Customer.objects.filter(name__in=["prefetch", str(now())])

@feed.track(Order, prefetch_related=[Prefetch("customer", chosen)])
@redacted("argument")
def describe(order, change):
    from shop.late import late
    return Serializer(order).data, late(), starred(), order.get_state_display()
""",
}
CHANGES = [
    *("label", "text", "choice", "property", "field", "constant", "local import", "star"),
    *("wrapper", "prefetch", "argument"),
]
NO_CHANGES = [
    "nothing",
    "help",
    "unused method",
    "unused serializer",
    "unused constant",
    "permission",
]
# Each release is imported by a process of its own.
PROGRAM = """
import os, sys, django, rest_framework
from django.conf import settings
import django.db.models, django.contrib.admin

for folder in sys.argv[1:]:
    if not os.fork():
        sys.path.insert(0, folder)
        databases = {"default": {"ENGINE": "django.db.backends.sqlite3"}}
        settings.configure(INSTALLED_APPS=["shop", "changes"], DATABASES=databases)
        django.setup()
        from shop.feeds import feed
        print(feed.sources[0].function_digest, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.portable
def test_the_digest_follows_the_code_that_is_used(tmp_path):
    edits = ["none", *NO_CHANGES, *CHANGES]
    for edit, (name, text) in itertools.product(edits, FILES.items()):
        (package := tmp_path / edit / "shop").mkdir(parents=True, exist_ok=True)
        for quote in "'\"":
            text = text.replace(f"{quote}{edit}{quote}", "'edited'")
        (package / f"{name}.py").write_text(text)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *(tmp_path / it for it in edits)],
        env=clean_environment(PYTHONPATH=ROOT),
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    digests = dict(zip(edits, done.stdout.split(), strict=True))
    assert [edit for edit in edits if digests[edit] != digests["none"]] == CHANGES


CLASS = "class Fields:\n    names = [{!r}]\n    def describe(self, it, change): return self.names\n"
SHAPES = {
    "a factory": CLASS
    + "def make(of): return lambda it, change: of.names\ndescribe = make(Fields)",
    "a partial": CLASS
    + "def use(it, change, of): return of.names\ndescribe = partial(use, of=Fields)",
    "a class that a function makes": "def make():\n    class Made:\n        names = [{!r}]\n"
    "    return Made\ndescribe = make()",
    "a bound method": CLASS + "describe = Fields().describe",
    "async": "async def helper(): return {!r}\ndef describe(it, change): return helper()",
    "a lazy object": "describe = (lambda it: lambda: (it, {!r}))(SimpleLazyObject(exit))",
}
IMPORTS = "from functools import partial\nfrom django.utils.functional import SimpleLazyObject\n"


@pytest.mark.parametrize("text", SHAPES.values(), ids=SHAPES)
def test_code_that_a_callable_holds_counts(tmp_path, text):
    modules = [imported(tmp_path, feeds=IMPORTS + text.format(word)) for word in "aab"]
    first, same, other = (code_digest(it.describe) for it in modules)
    assert first == same != other


def test_a_module_that_is_imported_late_is_read_and_not_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (folder := tmp_path / "billing/no_init").mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("exit()")
    text = "def describe(it, change):\n    from billing.no_init.money import x\n    return x"
    describe, digests = imported(tmp_path, feeds=text).describe, set()
    for value in (1, 22):
        (folder / "money.py").write_text(f"x = {value}")
        digests.add(code_digest(describe))
    assert len(digests) == 2
