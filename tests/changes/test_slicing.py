"""A describe function is cut down to what decides who gets its event."""

import pytest

from changes.utils.slicing import audience_slice
from tests.changes.modules import imported

# Each function, and the attributes that its slice reads.
SLICES = {
    "content": ("return Change(it.a, it.b, it.c, {'s': [it.d]}, occurred_at=it.e)", "d"),
    "variables": (
        "x = it.a; y = it.b; d = {'x': x, 'y': y}; return Change('', d, audience=x)",
        "a",
    ),
    "a guard": ("d = it.a\n    if not it.b: return None\n    return Change('', d)", "b"),
    "a branch for the content": (
        "d = {}\n    if it.a: d['x'] = it.b\n    for x in it.c: d.update(x=x)\n"
        "    return Change('', d)",
        "",
    ),
    "a list that is filled": (
        "s = []\n    for x in it.a: s.append(x)\n    fill(s, it.b)\n"
        "    return Change('', it.c, scopes={'s': s})",
        "ab",
    ),
    "a helper's arguments": ("return event(it.a, audience=it.b, data=it.c)", "b"),
    "a method": ("return it.as_change()", "b"),
    "equal branches": ("if it.a: return Change('x')\n    else: return Change('y', it.b)", ""),
    "an error that is raised again": (
        "try: return Change('', it.a)\n    except KeyError: raise",
        "",
    ),
    "a lazy object": ("if not it: lazy.load()\n    return Change('', it.a)", ""),
    "a helper": ("return helper(it)", "b"),
    "a caught error": ("try: return Change('', it.a)\n    except KeyError: return None", "a"),
    "a block": (
        "with nullcontext():\n        d = it.a\n        return Change('', d, audience=it.b)",
        "b",
    ),
}
FILE = """
from contextlib import nullcontext
from functools import wraps
from django.utils.functional import SimpleLazyObject
from changes.feeds import Change

def fill(values, value): values.append(value)
def helper(it): return Change("", it.a, audience=it.b)
def event(type, data, audience): return Change(type, data, audience=audience)
lazy = SimpleLazyObject(exit)
class Record:
    def __init__(self): self.read = set()
    def __getattr__(self, name): return self.read.add(name) or name
    def as_change(self): return Change("", self.a, audience=self.b)
class Describer:
    def describe(self, record): return describe(record)
    __call__ = describe
def logged(function):
    @wraps(function)
    def wrapper(*arguments): return function(*arguments)
    return wrapper

def describe(it, change="created"):
    {}
decorated = logged(describe)
"""


@pytest.mark.parametrize(("body", "expected"), SLICES.values(), ids=SLICES)
def test_a_slice_reads_only_what_decides_the_audience(tmp_path, body, expected):
    module = imported(tmp_path, feeds=FILE.format(body))
    describer = module.Describer()
    for function in (module.describe, module.decorated, describer.describe, describer):
        sliced = audience_slice(function, module.Record)(record := module.Record())
        assert record.read == set(expected)
        whole = function(module.Record())
        assert (sliced.audience, sliced.scopes) == (whole.audience, whole.scopes)
