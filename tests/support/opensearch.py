"""A throwaway OpenSearch. `python -m tests.support.opensearch COMMAND` runs a command against one.

`.ci/opensearch FOLDER` unpacks the server, and prints the OPENSEARCH_HOME that this needs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.programs import program
from tests.support.services import running
from tests.support.waiting import eventually, free_port

# OpenSearch refuses to run as root.
OWNER = "nobody" if os.geteuid() == 0 else None
# Each one slows the start.
MODULES = ("analysis-common", "ingest-common", "lang-painless", "reindex", "transport-netty4")
# For a short life, a quick start counts for more than the best compiled code.
SHORT_LIVED = "-Xms256m -Xmx256m -XX:TieredStopAtLevel=1"
SETTINGS = """
discovery.type: single-node
network.host: 127.0.0.1
http.port: {port}
transport.port: {transport}
http.max_content_length: {most}
path.repo: {folder}/snapshots
cluster.routing.allocation.disk.threshold_enabled: false
"""


def installed():
    named = os.environ.get("OPENSEARCH_URL") or os.environ.get("OPENSEARCH_HOME")
    return bool(named or shutil.which("opensearch"))


@contextmanager
def opensearch(java_options=SHORT_LIVED, largest_request="1mb"):
    """Yields its URL. With OPENSEARCH_URL set, that server is used instead."""
    if url := os.environ.get("OPENSEARCH_URL"):
        yield url
        return
    home = os.environ.get("OPENSEARCH_HOME")
    original = Path(home or Path(program("opensearch")).resolve().parents[1])
    with tempfile.TemporaryDirectory(prefix="feedsite-opensearch-") as name:
        folder, port = Path(name), free_port()
        # A copy, which its owner can read and write wherever the original is.
        for part in ("bin", "lib", "agent", "config", *(f"modules/{it}" for it in MODULES)):
            shutil.copytree(original / part, folder / part)
        for part in ("plugins", "logs", "tmp"):
            (folder / part).mkdir()
        settings = SETTINGS.format(
            port=port, transport=free_port(), folder=folder, most=largest_request
        )
        (folder / "config/opensearch.yml").write_text(settings)
        environment = os.environ | {
            "OPENSEARCH_HOME": name,
            "OPENSEARCH_JAVA_OPTS": java_options,
            "OPENSEARCH_TMPDIR": f"{folder}/tmp",
        }
        if (jdk := original / "jdk").exists():
            environment["OPENSEARCH_JAVA_HOME"] = str(jdk.resolve())
        if OWNER:
            subprocess.run(["chown", "-R", OWNER, folder], check=True)
        with running([folder / "bin/opensearch"], port, user=OWNER, cwd=folder, env=environment):
            url = f"http://127.0.0.1:{port}"
            health = f"{url}/_cluster/health?wait_for_status=yellow"
            eventually(lambda: httpx.get(health, trust_env=False, timeout=60).is_success)
            yield url


if __name__ == "__main__":
    with opensearch() as url:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | {"OPENSEARCH_URL": url}))
