"""Each kind of destination as its owner sees it: to read, and to interfere with."""

import json
import secrets
import shutil
import sqlite3
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from urllib.parse import quote

import httpx
import psycopg

from changes.subscriptions.model_destination import ModelDestination
from changes.subscriptions.model_rows import Rows
from changes.subscriptions.models import ModelCopy
from tests.shop.models import Copy
from tests.support.docs import code_blocks
from tests.support.mirrors import rows


class SqlStore:
    def empty(self):
        self.run(f"DELETE FROM {self.table}")

    def drop(self):
        self.run(f"DROP TABLE {self.table}")

    def remove(self, id):
        self.run(f"DELETE FROM {self.table} WHERE id = '{id}'")

    def write(self, id, data):
        self.remove(id)
        self.run(f"INSERT INTO {self.table} VALUES ('t', '{id}', '{json.dumps(data)}')")


class SQLiteStore(SqlStore):
    table, rebuild = "records", "rebuild"

    def __init__(self, folder):
        self.target, self.backup = folder / "copy.db", folder / "backup.db"

    def run(self, script):
        with closing(sqlite3.connect(self.target, 30)) as file:
            file.executescript(script)

    def seen(self):
        return rows(self.target) or {}

    def destroy(self):
        self.target.unlink()

    def back_up(self):
        shutil.copy(self.target, self.backup)

    def restore(self):
        self.backup.replace(self.target)

    def refuse_text(self):
        self.run(
            "CREATE TRIGGER numbers BEFORE INSERT ON records"
            " WHEN json_type(new.data, '$.n') = 'text' BEGIN SELECT RAISE(ABORT, 'no text'); END"
        )


class PostgreSQLStore(SqlStore):
    def __init__(self, url):
        self.url, self.table = url, f"copy_{secrets.token_hex(4)}"
        self.target, self.rebuild = f"{url}?table={self.table}", f"{self.table}__rebuild"

    def run(self, script):
        with psycopg.connect(self.url, autocommit=True) as db:
            done = db.execute(script)
            return done.description and done.fetchall()

    def seen(self):
        with suppress(psycopg.errors.UndefinedTable):
            return {it[:2]: it[2] for it in self.run(f"SELECT type, id, data FROM {self.table}")}
        return {}

    def destroy(self):
        self.run(f"DROP TABLE {self.table}, {self.table}__mirror, {self.rebuild}")

    def back_up(self):
        self.run(f"CREATE TABLE {self.table}_backup AS TABLE {self.table}")

    def restore(self):
        """The rows alone, so the checkpoint is ahead of them."""
        self.run(f"DELETE FROM {self.table}; INSERT INTO {self.table} TABLE {self.table}_backup")

    def refuse_text(self):
        self.run(f"ALTER TABLE {self.table} ADD CHECK (jsonb_typeof(data->'n') != 'string')")

    @contextmanager
    def full(self):
        self.run(
            f"""CREATE FUNCTION {self.table}() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER is_full BEFORE INSERT ON {self.table} EXECUTE FUNCTION {self.table}()"""
        )
        yield
        self.run(f"DROP FUNCTION {self.table} CASCADE")


class OpenSearchStore:
    def __init__(self, url):
        self.url, self.name = url, f"copy{secrets.token_hex(4)}"
        self.target = f"opensearch+{url}/{self.name}"
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=60)

    def call(self, method, path, body=None):
        answer = self.http.request(method, path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    def template(self, **template):
        body = {"index_patterns": [f"{self.name}-*"], "template": template}
        self.call("PUT", f"/_index_template/{self.name}", body)

    def indexes(self):
        return list(self.call("GET", f"/{self.name}-*"))

    def seen(self):
        if self.http.post(f"/{self.name}/_refresh").status_code == 404:
            return {}
        hits = self.call("GET", f"/{self.name}/_search?size=10000")["hits"]["hits"]
        return {tuple(it["_id"].split(":", 1)): it["_source"] for it in hits}

    def empty(self):
        self.seen()
        self.call("POST", f"/{self.name}/_delete_by_query", {"query": {"match_all": {}}})

    def drop(self):
        self.call("DELETE", f"/{self.name}-*/_alias/{self.name}")

    def destroy(self):
        self.call("DELETE", f"/{self.name}-*")

    def remove(self, id):
        self.call("DELETE", f"/{self.name}/_doc/t:{quote(str(id))}")

    def write(self, id, data):
        self.call("PUT", f"/{self.name}/_doc/t:{quote(str(id))}", data)

    def back_up(self):
        repository = {"type": "fs", "settings": {"location": self.name}}
        self.call("PUT", f"/_snapshot/{self.name}", repository)
        which = {"indices": f"{self.name}-*", "include_global_state": False}
        self.call("PUT", f"/_snapshot/{self.name}/one?wait_for_completion=true", which)

    def restore(self):
        self.call("POST", f"/{self.name}-*/_close")
        self.call("POST", f"/_snapshot/{self.name}/one/_restore?wait_for_completion=true")

    def refuse_text(self):
        mappings = {"properties": {"n": {"type": "long"}}}
        self.template(mappings=mappings)
        self.call("PUT", f"/{self.name}/_mapping", mappings)

    @contextmanager
    def full(self):
        """The block that a node sets when its disk is nearly full."""
        self.call("PUT", f"/{self.name}/_settings", {"index.blocks.read_only_allow_delete": True})
        yield
        self.call("PUT", f"/{self.name}/_settings", {"index.blocks.read_only_allow_delete": None})

    def close(self):
        self.destroy()
        self.http.close()


class ModelStore:
    def __init__(self):
        self.target = ModelDestination("copy", Rows(Copy), "t")

    def seen(self):
        found = {("t", row.pop("id")): row for row in Copy.objects.values()}
        return {key: {k: v for k, v in row.items() if v is not None} for key, row in found.items()}

    def empty(self):
        Copy.objects.all().delete()

    drop = empty

    def destroy(self):
        self.empty(), ModelCopy.objects.all().delete()

    def remove(self, id):
        Copy.objects.filter(pk=id).delete()

    def write(self, id, data):
        Copy(id=id, **data).save()

    def back_up(self):
        self.backup = list(Copy.objects.all())

    def restore(self):
        self.empty(), Copy.objects.bulk_create(self.backup)

    def refuse_text(self):
        """Its field does already."""


class SetAside:
    """A mirror's `refusals`."""

    def __init__(self):
        self.keys = set()

    def add(self, refused, events):
        self.keys.update(refused.reasons)

    def remove(self, keys):
        self.keys.difference_update(keys)


class OwnStore:
    """The manual's example of a destination of one's own."""

    def __init__(self):
        names = {}
        exec(code_blocks("engine/copies.md", "python")[0], names)
        self.target = names["InMemory"]()

    def seen(self):
        return dict(self.target.shown)

    def destroy(self):
        self.target.__init__()

    empty = drop = destroy

    def remove(self, id):
        del self.target.shown["t", str(id)]

    def write(self, id, data):
        self.target.shown["t", str(id)] = data

    def back_up(self):
        self.backup = deepcopy(vars(self.target))

    def restore(self):
        vars(self.target).update(self.backup)
