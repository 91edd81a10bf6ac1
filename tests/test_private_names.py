"""Names of other packages that we rely on, and for which they document no other way."""

import ast
import inspect
import re
from unittest.mock import Mock

import psycopg
from django.contrib.admin import ModelAdmin
from django.contrib.auth.models import User
from django.db import connection
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.backends.utils import CursorWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.models import ForeignKey, query
from django.db.models.base import ModelState
from django.db.models.deletion import Collector
from django.db.models.options import Options
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.http import HttpRequest
from django.utils.functional import SimpleLazyObject
from granian import Granian
from rest_framework.request import Request
from uvicorn.protocols.http.h11_impl import RequestResponseCycle

from tests.shop.models import Customer, Order
from tests.support.environment import ROOT


def test_granian_respawns_workers_where_our_server_steps_in():
    server = Granian("feedsite")
    assert callable(server._respawn_workers)
    assert server.respawned_wrks == {}


def test_granian_gives_a_worker_its_sockets_where_our_server_steps_in():
    source = inspect.getsource(Granian._spawn_worker)
    first = "args=(idx+1,self.process_name,callback_loader,((self._ssp,self._shd),self._sso),"
    assert first in "".join(source.split())


def test_psycopg_waits_in_a_method_that_takes_a_timeout():
    parameters = inspect.signature(psycopg.Connection.wait).parameters
    assert list(parameters) == ["self", "gen", "interval", "timeout"]
    assert "self._conn.wait(" in inspect.getsource(psycopg.Cursor.execute)


def test_uvicorns_send_leads_to_the_transport_that_with_waiting_aborts():
    arguments = {name: Mock() for name in inspect.signature(RequestResponseCycle).parameters}
    assert RequestResponseCycle(**arguments).send.__self__.transport is arguments["transport"]


# Each private name of Django's that the source uses, with something that has it.
DJANGO = {
    # Documented, though they begin with an underscore.
    "_base_manager": Order,
    "_default_manager": Order,
    "_meta": Order,
    "_state": Order(),
    # `untracked()` wraps it, so that saves still give events.
    "_save_table": Order,
    # A prefetch fills these without making a queryset for each record.
    "_prefetch_done": Order.objects.all(),
    "_result_cache": Order.objects.all(),
    # It shows whether a base manager gives other instances than a row's own.
    "_iterable_class": Order.objects.all(),
    # A context is sent from these, after the execute wrappers have seen the statement.
    "_execute": CursorWrapper,
    "_executemany": CursorWrapper,
    # Tells whether a request's user has been loaded.
    "_setup": SimpleLazyObject,
    "_wrapped": SimpleLazyObject(dict),
    # DRF's own way from its request to Django's.
    "_request": Request(HttpRequest()),
    # Background threads give their connection back to the engine's pool in it.
    "_close": BaseDatabaseWrapper,
    # The site's database backends override these.
    "_commit": BaseDatabaseWrapper,
    "_set_autocommit": BaseDatabaseWrapper,
    # Set from `set_password` until the save.
    "_password": User,
}
# Names that no object has until Django's code sets them, with that code.
DJANGO_TEXTS = {
    "_prefetched_objects_cache": query.prefetch_related_objects,
    "_changelist_filters": ModelAdmin.get_preserved_filters,
}
# Without an underscore, but undocumented.
DJANGO_INTERNALS = {
    BaseDatabaseCreation: ["deserialize_db_from_string"],
    BaseDatabaseWrapper: ["inc_thread_sharing", "wrap_database_errors"],
    Collector: ["delete"],
    CursorWrapper: ["execute", "executemany"],
    ForeignKey: ["get_col", "path_infos", "set_cached_value"],
    Options: ["get_path_from_parent"],
    MigrationExecutor: ["migration_plan"],
    ModelState: ["fields_cache"],
    Order: ["save_base"],
    Query: ["get_compiler", "sql_with_params"],
    SQLCompiler: ["get_converters"],
    type(Customer(pk=1).order_set): ["get_prefetch_querysets"],
}
OF_CONNECTIONS = ["atomic_blocks", "needs_rollback", "run_on_commit", "savepoint_ids"]
# Of named tuples, `os` and granian.
NOT_DJANGOS = {
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_exit",
    "_respawn_workers",
    "_spawn_worker",
}


def test_django_has_each_name():
    owned = [(owner, name) for name, owner in DJANGO.items()]
    owned += [(owner, name) for owner, names in DJANGO_INTERNALS.items() for name in names]
    owned += [(connection, name) for name in OF_CONNECTIONS]
    assert [name for owner, name in owned if not hasattr(owner, name)] == []
    assert all(name in inspect.getsource(code) for name, code in DJANGO_TEXTS.items())


def private_names(path):
    """Those that a file reads from another object, spells as a text, or overrides."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    used = {
        it.attr
        for it in nodes
        if isinstance(it, ast.Attribute) and ast.unparse(it.value) not in ("self", "cls")
    }
    if "opensearch" not in path.parts:
        pieces = [piece for it in nodes if isinstance(it, ast.JoinedStr) for piece in it.values]
        texts = [it for it in nodes if isinstance(it, ast.Constant) and it not in pieces]
        used |= {str(it.value) for it in texts}
    if path.name == "base.py" and "database" in path.parts:
        methods = [it for cls in nodes if isinstance(cls, ast.ClassDef) for it in cls.body]
        used |= {it.name for it in methods if isinstance(it, ast.FunctionDef)}
    return {name for name in used if re.fullmatch("_[a-z][a-z_]+", name)}


def test_the_list_is_complete():
    files = [it for name in ("changes", "feedsite", "notes") for it in (ROOT / name).rglob("*.py")]
    used = set().union(*(private_names(it) for it in files if "migrations" not in it.parts))
    assert used - NOT_DJANGOS == DJANGO.keys() | DJANGO_TEXTS.keys()
