"""Shorthand for Django's test client."""

import pytest
from django.test import Client

from tests.support.environment import POSTGRES_URL

postgres_only = pytest.mark.skipif(not POSTGRES_URL, reason="needs DATABASE_URL for PostgreSQL")
sqlite_only = pytest.mark.skipif(bool(POSTGRES_URL), reason="is about SQLite")

# Shared, because each new client loads the middleware again.
_anonymous = Client()


class Author:
    def __init__(self, label="author"):
        account = _anonymous.post("/register", {"label": label}, "application/json").json()
        self.id, self.key = account["actor_id"], account["key"]
        self.client = Client(headers={"Authorization": f"Bearer {self.key}"})

    def send(self, path, data="", content_type="application/json", retry_key=None):
        headers = {} if retry_key is None else {"Idempotency-Key": retry_key}
        return self.client.post(path, data, content_type, headers=headers)

    def post(self, body="text", **fields):
        return ok(self.send("/notes", {"body": body, **fields}), 201)

    def report(self, note, retry_key=None, **fields):
        data = {"revision": note["revision"], "outcome": "worked", **fields}
        return self.send(f"/notes/{note['id']}/reports", data, retry_key=retry_key)

    def withdraw(self, note):
        return self.send(f"/notes/{note['id']}/withdraw")


def link(note):
    return {"origin": note["origin"], "revision": note["revision"]}


def ok(response, status=200):
    assert response.status_code == status, response.content
    return response.json()


def get(path, **params):
    return _anonymous.get(path, params)


def refused(response, status, code, mentions=""):
    body = ok(response, status)
    assert body["code"] == code
    assert mentions in body["message"]
    assert body["request_id"] == response.headers["X-Request-ID"]
    assert response.headers["Cache-Control"] == "no-store"
    assert response.headers["Content-Type"] == "application/json"
    return body


def read_all(path="/changes", **params):
    """Every event of either format, and the cursor after the last."""
    key, cursor_param = ("items", "since") if path == "/changes" else ("events", "cursor")
    found = []
    while True:
        page = ok(get(path, **params))
        found += page[key]
        params[cursor_param] = page["next_cursor"]
        if not page["has_more"]:
            return found, page["next_cursor"]


def identities(**params):
    return [(item["type"], item["id"]) for item in read_all(**params)[0]]
