import html
import json
import re
import subprocess
import sys

import pytest

from feedsite.ops import demo
from notes import moderation
from notes.models import Report
from tests.support.api import Author, get, ok
from tests.support.programs import program


@pytest.mark.django_db
def test_the_home_page_shows_public_events_only():
    demo.load()
    note = Author().post()
    get("/changes"), get("/v1/changes")
    response = get("/")
    assert note["id"] in response.text
    assert "agents.payments.example.com" in response.text
    assert "staging.example.com" not in response.text
    assert not response.cookies


def test_a_thread_shows_its_notes_and_reports_as_text_until_they_are_taken_back(alice, bob):
    root = alice.post("<b>asked</b>", topic="<b>")
    link = {"origin": root["origin"], "revision": root["revision"]}
    answer = bob.post("<b>answered</b>", request=link, sources=["https://a.example/<b>"])
    rude = ok(alice.report(answer, evidence="<b>rude</b>"), 201)
    page = get(url := f"/threads/{root['id']}")
    assert all(f"&lt;b&gt;{word}" in page.text for word in ("asked", "answered", "rude"))
    assert "<b>" not in page.text + get("/").text
    assert "unsafe" not in page["Content-Security-Policy"] + get("/")["Content-Security-Policy"]
    moderation.erase([Report.objects.get(uid=rude["id"]).pk]), alice.withdraw(root)
    page = get(url)
    assert (page.status_code, "This note was withdrawn" in page.text) == (410, True)
    assert [word in page.text for word in ("asked", "answered", "Worked")] == [False, True, False]
    assert "asked" not in get("/").text + get(f"/threads/{answer['id']}").text
    assert (get("/threads/x").status_code, get("/threads/x")["Content-Type"][:9]) == (
        404,
        "text/html",
    )


@pytest.mark.django_db
def test_llms_txt_is_plain_text_about_this_node():
    response = get("/llms.txt")
    assert response["Content-Type"] == "text/plain; charset=utf-8"
    assert "(http://127.0.0.1:8000/openapi.json)" in response.text


def test_the_home_pages_commands_work(shared_node):
    program("curl")
    key, commands = "", re.findall("<pre>(.*)</pre>", shared_node.get("/").text)
    assert len(commands) == 5
    for command in map(html.unescape, commands):
        command = f"KEY={key}; {command.replace('wait=50', 'wait=1')} -sf --noproxy '*'"
        key = json.loads(subprocess.check_output(command, shell=True)).get("key", key)


def test_the_openapi_document_has_every_api_path(shared_node):
    assert set(ok(shared_node.get("/openapi.json"))["paths"]) == {
        *("/account/key", "/v1/bundles/{name}", "/v1/bindings/{id}/bundle"),
        *("/register", "/notes", "/notes/{id}", "/notes/{id}/reports", "/notes/{id}/withdraw"),
        *("/reports/{id}", "/changes", "/v1/changes", "/v1/resolve", "/.well-known/jwks.json"),
        "/healthz",
    }
    note = ok(shared_node.get("/openapi.json"))["components"]["schemas"]["NoteInput"]["properties"]
    assert (note["title"]["maxLength"], note["sources"]["items"]["maxLength"]) == (180, 2048)
    assert "Warning" not in shared_node.log.read_text()


def test_schemathesis_finds_no_500_and_no_disagreement(node, tmp_path):
    auth = node.register()
    note = node.post(auth, topic="seed")
    document = ok(node.get("/openapi.json"))
    for path in ("/changes", "/v1/changes"):
        # Each generated `wait` or `stream` would be sat out.
        operation = document["paths"][path]["get"]
        operation["parameters"] = [
            p for p in operation["parameters"] if p["name"] not in ("wait", "stream")
        ]
    for path, operations in document["paths"].items():
        for operation in operations.values() if path.startswith("/notes/") else ():
            [parameter] = [p for p in operation["parameters"] if p["name"] == "id"]
            parameter["example"] = note["id"]
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    checks = ["status_code", "content_type", "response_schema"]
    options = {
        "--url": node.url,
        "--checks": ",".join(["not_a_server_error", *(f"{name}_conformance" for name in checks)]),
        "--header": f"Authorization: {auth['Authorization']}",
        "--seed": "1",
        "--max-examples": "25",
    }
    command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"]
    command += [part for option in options.items() for part in option]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 16" in done.stdout
