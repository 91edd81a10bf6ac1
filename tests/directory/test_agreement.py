"""Through random lifecycles and restores, every way of getting a bundle says the same."""

import json
import subprocess

import pytest

from feedsite.client import resolve, sync_bundles
from tests.directory.making import is_placeholder
from tests.directory.test_lifecycles import NAMES
from tests.faults.test_takebacks import snapshot

pytestmark = pytest.mark.portable

# One process for the whole test, since starting one for each step would take most of its time.
ACTOR = """
import random, sys
from contextlib import suppress
from django.db import connection
from changes.errors import Refusal
from feedsite.directory.models import Binding
from tests.directory.making import organization, verified
from tests.directory.test_lifecycles import act
orgs = [verified("example.com").organization_id, organization()]
print(flush=True)
for line in sys.stdin:
    with suppress(Refusal):
        act(random.Random(line), orgs)
    hidden = [*Binding.objects.filter(version=0), *Binding.objects.filter(is_test=True)]
    print(*(binding.pk for binding in hidden), flush=True)
    connection.close()
"""


def trusted(text):
    """These bundles have no X.509 authority of their own, so each ends with a placeholder."""
    *keys, last = json.loads(text)["keys"]
    assert is_placeholder(last)
    return keys


def test_the_endpoint_the_assertion_and_a_folder_agree_and_the_sequence_only_rises(node, tmp_path):
    folder, last, with_keys = tmp_path / "bundles", {}, 0

    def check(hidden=()):
        nonlocal with_keys
        sync_bundles(node.url, folder, NAMES, once=True)
        for name in NAMES:
            signed, served = resolve(node.url, name), node.get(f"/v1/bundles/{name}")
            keys = json.loads(signed.bundle)["keys"] if signed and signed.bundle else []
            assert trusted((folder / f"{name}.json").read_text()) == keys
            assert served.status_code == (200 if signed else 404)
            if not signed:
                continue
            assert (trusted(served.text), signed.claims["binding_id"] in hidden) == (keys, False)
            assert (
                node.get(served.url, format="jwks").text
                == (folder / f"{name}.jwks.json").read_text()
            )
            sequence = served.json()["spiffe_sequence"]
            old_sequence, old_keys = last.get(name, (0, None))
            assert sequence >= old_sequence + (keys != old_keys)
            last[name], with_keys = (sequence, keys), with_keys + bool(keys)

    command = [*node.manage, "shell", "--no-imports", "--command", ACTOR]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=node.environment(), **pipes) as actor:
        actor.stdout.readline()
        for step in range(60):
            print(step, file=actor.stdin, flush=True)
            check(actor.stdout.readline().split())
            if step == 15:
                node.run("backup", tmp_path / "backup")
                put_back = snapshot(node, tmp_path / "dump")
            elif step in (30, 50):
                node.run("restore", tmp_path / "backup", "--no-input", *["--exact"] * (step == 30))
            elif step == 40:
                node.stop(), put_back(), node.start()
            if step in (30, 40, 50):
                check()
    assert (actor.returncode, with_keys > 40) == (0, True)
