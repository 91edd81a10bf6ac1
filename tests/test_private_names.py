"""Names of other packages that we rely on, and for which they document no other way."""

import inspect
from unittest.mock import Mock

import psycopg
from granian import Granian
from uvicorn.protocols.http.h11_impl import RequestResponseCycle


def test_granian_respawns_workers_where_our_server_steps_in():
    server = Granian("feedsite")
    assert callable(server._respawn_workers)
    assert server.respawned_wrks == {}


def test_psycopg_waits_in_a_method_that_takes_a_timeout():
    parameters = inspect.signature(psycopg.Connection.wait).parameters
    assert list(parameters) == ["self", "gen", "interval", "timeout"]
    assert "self._conn.wait(" in inspect.getsource(psycopg.Cursor.execute)


def test_uvicorns_send_leads_to_the_transport_that_with_waiting_aborts():
    arguments = {name: Mock() for name in inspect.signature(RequestResponseCycle).parameters}
    assert RequestResponseCycle(**arguments).send.__self__.transport is arguments["transport"]
