import re

import pytest
from django.db import OperationalError

from feedsite import urls
from tests.support.api import get, ok, refused

pytestmark = pytest.mark.django_db

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}


def fail_with(monkeypatch, error):
    def read(*args, **kwargs):
        raise error

    monkeypatch.setattr("changes.log.reading.read", read)


@pytest.mark.parametrize("path", ["/nothing", "/changes/", "/static/none.css", "/administer"])
def test_an_unknown_path_is_json(path):
    body = refused(get(path), 404, "not_found")
    assert re.fullmatch("req_[0-9a-z]{26}", body["request_id"])


@pytest.mark.parametrize(
    ("path", "is_the_cause"),
    [
        ("/changes/", True),
        ("/notes/note_1/reports//", True),
        ("/docs/", True),
        ("/nothing", False),
        ("/nothing/", False),
        ("/notes/a b", False),
        ("/v1/bundles/", False),
    ],
)
def test_a_final_slash_is_blamed_only_when_it_is_the_cause(path, is_the_cause):
    assert ("slash" in refused(get(path), 404, "not_found")["message"]) == is_the_cause


@pytest.mark.parametrize("name", ["prod.example.com", "spiffe://prod.example.com"])
@pytest.mark.parametrize("end", ["", "/"])
def test_a_bindings_name_in_place_of_its_id_is_explained(client, name, end):
    response = client.post(f"/v1/bindings/{name}/bundle{end}")
    assert repr(name) in refused(response, 404, "not_found", "needs the binding's id")["message"]


@pytest.mark.parametrize("path", ["/", "/docs", "/board", "/topics", "/llms.txt"])
def test_an_error_on_a_page_is_a_page_for_a_browser_only(client, limits, settings, path):
    settings.RATE_LIMITS = {"reads": "0/m"}
    page = client.get(path, headers=BROWSER)
    assert (page.status_code, page["Content-Type"][:9]) == (429, "text/html")
    assert f"Try again in {page['Retry-After']} s." in page.text
    refused(client.get(path, headers={"Accept": "*/*"}), 429, "rate_limited")


def test_a_browser_gets_a_page_for_an_outage_and_a_mistyped_path(client, monkeypatch):
    def fail(*args):
        raise OperationalError("connection refused")

    assert "<h1>Not Found</h1>" in client.get("/doc", headers=BROWSER).text
    monkeypatch.setattr("notes.browsing.newest", fail)
    assert "<h1>Service Unavailable</h1>" in client.get("/", headers=BROWSER).text


def test_every_api_path_gives_a_browser_json(client):
    api = [route for included in urls.urlpatterns[:2] for route in included.url_patterns]
    paths = [re.sub("<.*?>", "x", str(route.pattern)) for route in api]
    for path in [*paths, "openapi.json", "healthz"]:
        refused(client.delete(f"/{path}", headers=BROWSER), 405, "method_not_allowed")
        refused(client.get(f"/{path}/", headers=BROWSER), 404, "not_found")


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
