import re

import pytest
from django.db import OperationalError

from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db


def fail_with(monkeypatch, error):
    def read(*args, **kwargs):
        raise error

    monkeypatch.setattr("changes.log.reading.read", read)


@pytest.mark.parametrize("path", ["/nothing", "/changes/", "/static/none.css", "/administer"])
def test_an_unknown_path_is_json(path):
    body = refused(get(path), 404, "not_found")
    assert re.fullmatch("req_[0-9a-z]{26}", body["request_id"])


@pytest.mark.parametrize(("method", "path"), [("POST", "/changes"), ("DELETE", "/notes")])
def test_a_wrong_method_is_json(client, method, path):
    response = client.generic(method, path)
    refused(response, 405, "method_not_allowed", method)
    assert "GET" in response["Allow"]


def test_a_failure_is_logged_under_its_id_and_not_shown(monkeypatch, caplog):
    fail_with(monkeypatch, RuntimeError("the inner cause"))
    body = refused(get("/changes"), 500, "internal_error")
    assert "inner" not in str(body)
    assert f"{body['request_id']} failed" in caplog.text
    assert "the inner cause" in caplog.text


def test_a_database_outage_is_503(monkeypatch):
    fail_with(monkeypatch, OperationalError("connection refused"))
    response = get("/changes")
    refused(response, 503, "unavailable", "database")
    assert int(response["Retry-After"]) > 0


def test_a_public_read_is_the_same_for_everyone(admin_client, client):
    headers = {"Accept": "text/html", "Authorization": "Bearer bad", "Host": "evil.example"}
    response = admin_client.get("/changes", headers=headers)
    assert ok(response) == ok(client.get("/changes"))
    assert not response.cookies
    assert "Vary" not in response
    assert response["Access-Control-Allow-Origin"] == "*"
    assert response["Cache-Control"] == "no-store"


def test_other_origins_may_read_but_not_write(client):
    def preflight(method):
        return client.options("/notes", headers={"Access-Control-Request-Method": method})

    assert preflight("GET").status_code == 204
    refused(preflight("POST"), 403, "forbidden")


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        ("https://other.example", 403),
        ("null", 403),
        ("http://testserver", 201),
        ("http://127.0.0.1:8000", 201),
        ("http://127.0.0.1:800", 403),
    ],
)
def test_a_write_that_needs_no_preflight_is_refused_from_another_origin(client, origin, status):
    headers = {"Origin": origin, "Host": "testserver"}
    assert client.generic("POST", "/register", headers=headers).status_code == status


def test_utf16_without_a_mark_is_refused(alice):
    kind = "text/plain; charset=utf-16"
    refused(
        alice.client.generic("POST", "/notes", "text".encode("utf-16-be"), kind),
        400,
        "bad_request",
        "byte-order",
    )
    assert (
        ok(alice.client.generic("POST", "/notes", "text".encode("utf-16"), kind), 201)["body"]
        == "text"
    )


def test_a_chunked_body_that_wsgi_would_drop_is_refused(client):
    response = client.generic("POST", "/register", headers={"Transfer-Encoding": "chunked"})
    refused(response, 411, "length_required")


def test_the_log_has_one_line_a_request_and_no_key(alice, caplog):
    response = alice.client.get(f"/notes/a%0AINFO%20forged?key={alice.key}")
    assert caplog.text.count("\n") == 1
    assert response["X-Request-ID"] in caplog.text
    assert alice.key not in caplog.text


def marks(get_response):
    def middleware(request):
        response = get_response(request)
        response["X-Marked"] = "yes"
        return response

    return middleware


def test_middleware_added_to_the_settings_runs_for_the_api(client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.marks"]
    response = client.get("/v1/changes", headers={"Cookie": "csrftoken=malformed!"})
    assert (response["X-Marked"], dict(response.cookies)) == ("yes", {})
