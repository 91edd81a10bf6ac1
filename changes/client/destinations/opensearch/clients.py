"""Makes the driver's client for a URL, and names a client that a project made."""

import re
from typing import Any

import opensearchpy

from changes.client import destinations, exact_json
from changes.client.destinations.opensearch.bulk import PARALLEL_BULKS
from changes.client.errors import ClientError
from changes.client.transport import basic_authorization
from changes.client.urls import DEFAULT_PORTS, URL

TIMEOUT_SECONDS = 60


class Serializer(opensearchpy.JSONSerializer):
    def loads(self, s: str) -> Any:
        return exact_json.loads(s)


def of_url(text: str) -> tuple[opensearchpy.OpenSearch, str]:
    """The client, and the alias's name. That is empty if the URL has parameters."""
    try:
        url = URL(text.partition("+")[2])
    except ValueError:
        raise ClientError(f"{destinations.name_of(text)} has a bad host or port.") from None
    prefix, _, alias = url.path.rstrip("/").rpartition("/")
    port = "" if re.search(r":\d+$", url.host) else f":{DEFAULT_PORTS[url.scheme]}"
    # Pass the login as a header, since the driver logs the address.
    client = opensearchpy.OpenSearch(
        f"{url.scheme}://{url.host}{port}{prefix}",
        headers={"authorization": basic_authorization(url.login)} if url.login else None,
        serializer=Serializer(),
        timeout=TIMEOUT_SECONDS,
        max_retries=0,
        pool_maxsize=PARALLEL_BULKS,
    )
    return client, "" if url.pairs else alias


def name_of(client: object, alias: str) -> str:
    if not isinstance(client, opensearchpy.OpenSearch):
        raise ClientError("OpenSearch takes an opensearchpy.OpenSearch, and an alias's name.")
    hosts = (
        f"{it.get('host', 'localhost')}:{it.get('port', 9200)}" for it in client.transport.hosts
    )
    return f"opensearch://{min(hosts)}/{alias}"
