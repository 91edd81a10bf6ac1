"""A copy in OpenSearch. Readers use the alias NAME, and each rebuild fills an index NAME-BUILD.

The checkpoint is a document of that index, which the alias's filter hides. It is saved after
the records, and only if no other worker has saved one since.

Two things keep a late request from undoing a newer one. Each bulk request has a higher external
version than any before it. A deleted document's version is forgotten after a while, so a worker
also writes through an alias of its own, which is removed when it fails or another takes over.
"""

import re
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import opensearchpy
from opensearchpy import helpers

from changes.client.destinations import name_of
from changes.client.destinations.base import Checkpoint, Destination, has
from changes.client.destinations.opensearch import bulk, clients, failures, mappings
from changes.client.destinations.opensearch.bulk import STATE
from changes.client.errors import ClientError, Conflict, Refused, Unavailable
from changes.client.records import Key, Record

ONLY_RECORDS = {"bool": {"must_not": {"ids": {"values": [STATE]}}}}
# How long searches of an index that has been replaced may go on before it is deleted.
SEARCH_SECONDS = 5
# Another program's write raises a document's version by one, which must not block ours.
VERSION_STEP = 2**20
CREATED, REFRESH = "index.creation_date", "index.refresh_interval"
NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,199}")


@dataclass(frozen=True)
class State:
    """What the checkpoint's document holds."""

    checkpoint: str
    # The index's UUID and history UUID. Restoring a snapshot changes this value.
    history: str
    # The index's own setting, to put back once the index is filled.
    refresh_interval: str | None
    # The external version of the last bulk request that is known to have ended.
    version: int = 0
    writer: str = ""
    # One record's id, to detect an emptied index: deleting through the alias spares the state.
    sample: str | None = None


@dataclass(frozen=True)
class Loaded:
    index: str
    checkpoint: Checkpoint
    state: State
    # Parameters that make saving the state fail if another worker has saved it since.
    unchanged: dict[str, int]


class Index(NamedTuple):
    name: str
    is_live: bool
    # Another index has replaced this one, which is about to be deleted.
    is_retired: bool
    history: str
    refresh_interval: str | None
    final_pipeline: str | None
    # Those that are not the mirror's own, each with its filter and routing.
    aliases: dict[str, Any]


class OpenSearch(Destination):
    allows_threads = True

    def __init__(self, client: str | opensearchpy.OpenSearch, name: str = "") -> None:
        """It takes a whole URL, or a client of the project's own and the alias's name."""
        self.has_own_client = isinstance(client, str)
        if isinstance(client, str):
            self.name = name_of(client)
            self.client, self.alias = clients.of_url(client)
        else:
            self.client, self.alias, self.name = client, name, clients.name_of(client, name)
        if not NAME.fullmatch(self.alias):
            raise ClientError(
                f"{self} must end with an alias's name, of lowercase letters, digits, - _ and dots."
            )
        self._loaded: Loaded | None = None
        self._writer = self._unrefreshed = ""
        self.use_mappings({}, {})

    def use_mappings(self, typed: mappings.Json, own: mappings.Json) -> None:
        """For the next rebuild. An index template overrides `typed`, and `own` overrides both."""
        self._typed, self._own = typed, own

    def __str__(self) -> str:
        return self.name

    def load(self) -> Checkpoint | None:
        with self._requests():
            loaded = self._load()
        return loaded.checkpoint if loaded else None

    def apply(self, records: Sequence[Record], checkpoint: Checkpoint) -> None:
        documents = bulk.by_id(records)
        with self._requests():
            loaded = self._take_over(checkpoint)
            version, batch = loaded.state.version + VERSION_STEP, documents
            while batch:
                if (sample := batch.get(loaded.state.sample or "")) and sample.is_deleted:
                    loaded = self._replace_sample(loaded, documents)
                self._unrefreshed = loaded.index
                # A pipeline that drops a document would leave its earlier state in the index.
                dropped = self._bulk(loaded, batch, version)
                batch = {id: batch[id]._replace(is_deleted=True) for id in dropped}
                documents |= batch
            kept = next((id for id, it in documents.items() if not it.is_deleted), None)
            self._save(loaded, checkpoint, version=version, sample=loaded.state.sample or kept)

    def begin_rebuild(self, checkpoint: Checkpoint) -> None:
        with self._requests():
            self._drop([it.name for it in self._all_indexes() if not it.is_live])
            name, writer = f"{self.alias}-{checkpoint.build}", self._new_writer()
            own = mappings.completed(self._own, self._typed)
            own["properties"] = own.get("properties", {}) | {
                STATE: {"type": "object", "enabled": False}
            }
            self.client.indices.create(index=name, body={"mappings": own, "aliases": {writer: {}}})
            if self._typed:
                [present] = self.client.indices.get_mapping(index=name).values()
                if lacking := mappings.lacking(self._typed, present["mappings"]):
                    self.client.indices.put_mapping(index=name, body={"properties": lacking})
            if not (index := next((it for it in self._indexes() if it.name == name), None)):
                raise Conflict("Another worker has begun a rebuild.")
            self.client.indices.put_settings(index=name, body={"refresh_interval": "-1"})
            self._writer = writer
            state = State("", index.history, index.refresh_interval)
            try:
                saved = self._save(Loaded(name, checkpoint, state, {}), checkpoint)
                is_kept = not index.final_pipeline or self._get(name) == saved
            except (opensearchpy.TransportError, KeyError, TypeError, ClientError) as error:
                if not index.final_pipeline or isinstance(error, opensearchpy.ConnectionError):
                    raise
                is_kept = False
            if not is_kept:
                self._drop([name])
                raise ClientError(
                    f"The final_pipeline of {self} refuses or alters the mirror's own document."
                    f" Give its processors the condition ctx._id != '{STATE}'."
                )

    def finish_rebuild(self, checkpoint: Checkpoint) -> None:
        with self._requests():
            loaded = self._take_over(checkpoint)
            index, writer = loaded.index, self._new_writer()
            settings = {"refresh_interval": loaded.state.refresh_interval}
            self.client.indices.put_settings(index=index, body=settings)
            self._refresh(index)
            if not self._has_sample(loaded):
                raise Conflict("The new index has been emptied.")
            replaced = [it for it in self._all_indexes() if it.name != index]
            others = [it.name for it in replaced]
            self._change_aliases(
                # Fails the whole change if this rebuild has been given up.
                {"remove": {"index": index, "alias": self._writer, "must_exist": True}},
                {"add": {"index": index, "alias": writer}},
                {"add": {"index": index, "alias": self.alias, "filter": ONLY_RECORDS}},
                # Not `remove_index`: searches would fail until the deletion had ended.
                *(action for it in replaced for action in self._retiring(it, index)),
            )
            self._writer = writer
            self._await_searches(others)
            self._drop(others)
            self._save(loaded, checkpoint)

    def records(self) -> Iterator[Record]:
        with self._requests():
            if index := _current(self._indexes()):
                yield from self._scan(index.name, ONLY_RECORDS)

    def find(self, type: str, field: str, values: Collection[str]) -> list[str]:
        with self._requests():
            if not (index := _current(self._indexes())):
                return []
            query: dict[str, Any] = ONLY_RECORDS
            # The user's mapping may leave the field unsearchable.
            found = self.client.field_caps(index=index.name, fields=field)["fields"].get(field, {})
            if any(found.get(it, {}).get("searchable") for it in ("keyword", "text")):
                query = {"bool": {"should": [{"match_phrase": {field: it}} for it in values]}}
            records = self._scan(index.name, query)
            return [it.id for it in records if it.type == type and has(it.data, field, values)]

    def close(self) -> None:
        # Refresh, so that a search right after `mirror --once` finds everything.
        if self._unrefreshed:
            with suppress(opensearchpy.OpenSearchException, Unavailable):
                self._refresh(self._unrefreshed)
        self._loaded, self._unrefreshed = None, ""
        if self.has_own_client:
            self.client.close()

    @contextmanager
    def _requests(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A request may still be running. Forget the writer, so that the next write replaces it.
            self._loaded, self._writer = None, ""
            if isinstance(error, opensearchpy.OpenSearchException):
                raise failures.of_exception(self.name, error) from None
            raise

    def _indexes(self) -> list[Index]:
        return [it for it in self._all_indexes() if not it.is_retired]

    def _all_indexes(self) -> list[Index]:
        """All indexes of this copy, oldest first."""
        found = self.client.indices.get(
            index=f"{self.alias},{self.alias}-*",
            ignore_unavailable=True,
            expand_wildcards="all",
            flat_settings=True,
        )
        indexes = []
        for name, it in sorted(found.items(), key=lambda it: it[1]["settings"][CREATED]):
            settings, aliases = it["settings"], it.get("aliases", {})
            is_live = self.alias in aliases
            if re.fullmatch(rf"{re.escape(self.alias)}-[0-9a-f]{{12}}", name):
                history = f"{settings['index.uuid']} {settings.get('index.history.uuid')}"
                is_retired = f"{name}-retired" in aliases and not is_live
                ours = rf"{re.escape(self.alias)}(-writer-.*)?|{re.escape(name)}-retired"
                others = {key: it for key, it in aliases.items() if not re.fullmatch(ours, key)}
                rest = (settings.get(REFRESH), settings.get("index.final_pipeline"), others)
                indexes.append(Index(name, is_live, is_retired, history, *rest))
            elif is_live or name == self.alias:
                raise ClientError(
                    f"{self} is the index {name!r}, which no mirror made. Use another name."
                )
        return indexes

    def _load(self) -> Loaded | None:
        self._loaded, indexes = None, self._indexes()
        if not (index := _current(indexes)):
            return None
        if not (loaded := self._get(index.name)):
            # Another worker may have just replaced the index.
            return None if self._indexes() == indexes else self._load()
        while not (has_sample := self._has_sample(loaded)):
            # Another worker may have chosen a new sample, and then deleted this one.
            if (again := self._get(index.name)) == loaded:
                break
            if not (loaded := again):
                return None
        is_in_place = loaded.checkpoint.is_rebuilding or (index.is_live and len(indexes) == 1)
        if not is_in_place and self._indexes() != indexes:
            # Another worker has just finished the rebuild.
            return self._load()
        is_intact = has_sample and is_in_place and loaded.state.history == index.history
        self._loaded = replace(loaded, checkpoint=replace(loaded.checkpoint, is_intact=is_intact))
        return self._loaded

    def _get(self, index: str) -> Loaded | None:
        found = self.client.get(index=index, id=STATE, ignore=404)
        if not found.get("found"):
            return None
        if STATE not in found.get("_source", {}):
            raise ClientError(f"The index template of {self} must keep each document's _source.")
        state = State(**found["_source"][STATE])
        return Loaded(index, Checkpoint.from_json(state.checkpoint), state, _unchanged(found))

    def _has_sample(self, loaded: Loaded) -> bool:
        sample = loaded.state.sample
        if not sample:
            return True
        [found] = self.client.mget(index=loaded.index, body={"ids": [sample]}, _source=False)[
            "docs"
        ]
        if "error" in found:
            raise failures.of_answer(self.name, 503, found["error"])
        return bool(found["found"])

    def _save(self, loaded: Loaded, checkpoint: Checkpoint, **changes: Any) -> Loaded:
        state = replace(
            loaded.state, checkpoint=checkpoint.to_json(), writer=self._writer, **changes
        )
        saved = self.client.index(
            index=self._writer,
            id=STATE,
            body={STATE: asdict(state)},
            params={"require_alias": "true", "pipeline": "_none", **loaded.unchanged},
        )
        self._loaded = Loaded(loaded.index, checkpoint, state, _unchanged(saved))
        return self._loaded

    def _take_over(self, checkpoint: Checkpoint) -> Loaded:
        """Make this worker the index's only writer, if it is not already."""
        if not (loaded := self._loaded or self._load()):
            raise Conflict("The copy has been dropped.")
        checkpoint.must_follow(loaded.checkpoint)
        if loaded.state.writer == self._writer:
            return loaded
        self._writer = self._new_writer()
        adding = {"add": {"index": loaded.index, "alias": self._writer}}
        self._change_aliases(self._no_writers(loaded.index), adding)
        return self._save(loaded, loaded.checkpoint, version=loaded.state.version + VERSION_STEP)

    def _new_writer(self) -> str:
        return f"{self.alias}-writer-{secrets.token_hex(4)}"

    def _no_writers(self, index: str) -> dict[str, Any]:
        return {"remove": {"index": index, "alias": f"{self.alias}-writer-*"}}

    def _retiring(self, old: Index, new: str) -> list[dict[str, Any]]:
        index, moved = old.name, old.aliases if old.is_live else {}
        return [
            *({"remove": {"index": index, "alias": name}} for name in moved),
            *({"add": {"index": new, "alias": name, **it}} for name, it in moved.items()),
            self._no_writers(index),
            {"remove": {"index": index, "alias": self.alias}},
            {"add": {"index": index, "alias": f"{index}-retired"}},
        ]

    def _change_aliases(self, *actions: dict[str, Any]) -> None:
        if not self.client.indices.update_aliases(body={"actions": actions})["acknowledged"]:
            raise Unavailable(f"Not every node of {self} has confirmed a change of aliases.")

    def _await_searches(self, names: list[str]) -> None:
        deadline = time.monotonic() + SEARCH_SECONDS
        while names and time.monotonic() < deadline:
            found = self.client.indices.stats(index=names, metric="search")["_all"]["total"]
            if not found.get("search", {}).get("open_contexts"):
                return
            time.sleep(0.05)

    def _drop(self, names: list[str]) -> None:
        """Delete indexes. Each first loses its state and writer, so that it cannot go live."""
        if not names:
            return
        for name in names:
            # Unlike an indexing request, a delete never creates the index.
            self.client.delete(index=name, id=STATE, ignore=404)
            with suppress(opensearchpy.NotFoundError):
                self._change_aliases(self._no_writers(name))
        for index in self._all_indexes():
            if index.name in names and not index.is_live:
                self.client.indices.delete(index=index.name, ignore=404)

    def _replace_sample(self, loaded: Loaded, documents: dict[str, Record]) -> Loaded:
        """Choose a new sample at random, since records are often deleted in writing order."""
        deleted = [STATE, *(id for id, it in documents.items() if it.is_deleted)]
        others = {"bool": {"must_not": {"ids": {"values": deleted}}}}
        query = {"function_score": {"query": others, "random_score": {}}}
        self._refresh(loaded.index)
        found = self.client.search(index=loaded.index, body={"query": query}, size=1, _source=False)
        if not self._has_sample(loaded):
            raise Conflict("The index has been emptied.")
        sample = next((it["_id"] for it in found["hits"]["hits"]), None)
        return self._save(loaded, loaded.checkpoint, sample=sample)

    def _bulk(self, loaded: Loaded, documents: dict[str, Record], version: int) -> list[str]:
        """Returns the ids of the documents that a pipeline dropped."""
        results = bulk.write(self.client, self._writer, documents, version)
        reasons, dropped = dict[Key, str](), []
        for (id, record), result in zip(documents.items(), results, strict=True):
            if "error" in result:
                failure = failures.of_answer(self.name, result["status"], result["error"])
                if not failures.is_of_document(result["status"], result["error"]):
                    raise failure
                reasons[record.key] = failures.reason(result["error"])
            elif result.get("result") == "noop" and not record.is_deleted:
                dropped.append(id)
            elif result["status"] == 201 and id == loaded.state.sample:
                # The sample was missing, so the index was emptied after the load.
                self._save(loaded, loaded.checkpoint, history="")
                raise Conflict("The index has been emptied.")
        if reasons:
            # Saving raises Conflict if another worker's versions caused the refusals.
            self._save(loaded, loaded.checkpoint)
            raise Refused(reasons)
        return dropped

    def _refresh(self, index: str) -> None:
        if self.client.indices.refresh(index=index)["_shards"]["failed"]:
            raise Unavailable(f"Not every shard of {self} could be refreshed.")
        self._unrefreshed = ""

    def _scan(self, index: str, query: dict[str, Any]) -> Iterator[Record]:
        self._refresh(index)
        for hit in helpers.scan(self.client, {"query": query}, index=index, size=500):
            type, colon, id = hit["_id"].partition(":")
            # Another program's document has no type.
            yield Record(type, id, hit["_source"]) if colon else Record("", type, hit["_source"])


def _current(indexes: list[Index]) -> Index | None:
    """The index that is being filled, or else the one that readers see."""
    candidates = [it for it in indexes if not it.is_live] or indexes
    return candidates[-1] if candidates else None


def _unchanged(answer: dict[str, Any]) -> dict[str, int]:
    return {"if_seq_no": answer["_seq_no"], "if_primary_term": answer["_primary_term"]}
