"""Trust files change only on a good answer, and only whole."""

import base64
import json
import subprocess
import sys

import pytest

from feedsite.assertion_format import bundle_hash
from feedsite.client import ClientError, resolve, sync_bundles
from feedsite.trust.keys import is_private
from tests.client.test_resolve import KEYS, STRANGER, answer
from tests.directory.making import authority_for, bundle, is_placeholder, jwk
from tests.support.environment import ROOT, clean_environment
from tests.support.node import MANAGE
from tests.support.waiting import eventually

EPOCH = "a" * 16
OLD, NEW = (bundle(jwk(), jwk("x509-svid")).decode() for _ in range(2))


def cursor(position, epoch=EPOCH):
    return base64.urlsafe_b64encode(f"e{epoch}.s{position}".encode()).decode().rstrip("=")


def page(position, version=None):
    data = {"binding_id": "b", "binding_version": version}
    events = [{"id": "e", "subject": {"trust_domain": "example.com"}, "data": data}] * bool(version)
    return 200, {"events": events, "next_cursor": cursor(position), "has_more": False}


def signed(peer, text, version, **changed):
    claims = {"binding_id": "b", "binding_version": version, "bundle_sha256": bundle_hash(text)}
    return [answer(peer, text, **{"epoch": EPOCH} | claims | changed), (200, KEYS)]


def files(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


def written(folder, name="example.com"):
    return json.loads((folder / f"{name}.json").read_text())


def sync(peer, folder, version, text=None):
    """With no text, the binding is suspended."""
    answers = signed(peer, text or OLD, version, state="active" if text else "suspended")
    peer.answers += [page(version, version), *answers]
    sync_bundles(peer.url, folder, ["example.com"], once=True)
    return written(folder)


@pytest.fixture
def folder(peer, tmp_path):
    peer.answers += [(410, {"next_cursor": cursor(1)}), page(1), *signed(peer, OLD, 1)]
    sync_bundles(peer.url, tmp_path / "trust", ["example.com"], once=True)
    return tmp_path / "trust"


BAD = {
    "stale: it has version 1, not 2": lambda peer: signed(peer, OLD, 1),
    "stale: it knows of no binding": lambda peer: [(404, {}), (200, KEYS)],
    "another epoch": lambda peer: signed(peer, NEW, 2, epoch="b" * 16),
    "Signature": lambda peer: signed(peer, NEW, 2, key=STRANGER),
    "subject": lambda peer: signed(peer, NEW, 2, sub="example.org"),
    "not the one": lambda peer: signed(peer, NEW, 2, bundle_sha256=bundle_hash(OLD)),
    "no SPIFFE bundle": lambda peer: signed(peer, "[]", 2),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_answer_keeps_the_files_and_the_cursor(peer, folder, cause, caplog):
    before = files(folder)
    peer.answers += [page(2, version=2), *BAD[cause](peer)]
    with pytest.raises(ClientError, match=r"Not up to date: example\.com"):
        sync_bundles(peer.url, folder, ["example.com"], once=True)
    assert (files(folder), cause in caplog.text) == (before, True)

    peer.answers += [page(2, version=2), *signed(peer, NEW, 2)]
    sync_bundles(peer.url, folder, ["example.com"], once=True)
    assert peer.asked[-3]["cursor"] == cursor(1)
    assert json.loads(files(folder)["example.com.json"]) == json.loads(NEW)


def test_a_lower_version_is_good_in_a_new_epoch(peer, folder):
    peer.answers += [page(2, version=2), *signed(peer, NEW, 2)]
    sync_bundles(peer.url, folder, ["example.com"], once=True)
    restored = cursor(1, other := "b" * 16)
    peer.answers += [
        (410, {"next_cursor": restored}),
        (200, page(1)[1] | {"next_cursor": restored}),
    ]
    peer.answers += signed(peer, OLD, 1, epoch=other)
    sync_bundles(peer.url, folder, ["example.com"], once=True)
    assert json.loads(files(folder)["example.com.json"]) == json.loads(OLD)


def test_a_suspension_leaves_the_folders_own_placeholder_and_no_jwt_key(peer, folder, tmp_path):
    [placeholder] = sync(peer, folder, 2)["keys"]
    suspended = files(folder)
    assert is_placeholder(placeholder)
    assert placeholder["x5c"][0] in suspended["example.com.pem"].replace("\n", "")
    assert suspended["example.com.jwks.json"] == '{"keys":[]}'
    assert sync(peer, folder, 3, OLD) == json.loads(OLD)
    sync(peer, folder, 4)
    assert files(folder) == suspended
    assert sync(peer, tmp_path / "other", 4)["keys"] != [placeholder]
    assert not any(is_private(json.loads(it.read_text())) for it in folder.glob("*.json"))


@pytest.mark.parametrize(("owners", "first"), [(5, 5), (2**64 - 1, 2**62)])
def test_the_sequence_rises_with_each_change_and_only_then(peer, folder, owners, first):
    text, reset = (bundle(spiffe_sequence=it).decode() for it in (owners, 1))
    steps = enumerate([text, text, None, None, text, reset], 2)
    sequences = [sync(peer, folder, *step)["spiffe_sequence"] - first for step in steps]
    assert sequences == [0, 0, 1, 1, 2, 3]


def test_files_hold_only_what_relying_parties_parse(peer, folder, caplog):
    root, dotted = jwk("x509-svid"), authority_for("spiffe://example.com.")
    text = bundle(root | {"kid": "a"}, dotted, jwk("wit-svid")).decode()
    assert sync(peer, folder, 2, text)["keys"] == [root]
    assert "A key of example.com is left out" in caplog.text
    assert [*map(is_placeholder, sync(peer, folder, 3, bundle(dotted).decode())["keys"])] == [True]


def test_an_earlier_releases_folder_keeps_its_place_and_loses_its_empty_files(peer, tmp_path):
    state = {"format": 1, "url": f"{peer.url}/v1/changes", "cursor": cursor(7), "epoch": EPOCH}
    state["versions"] = {"example.com": {"b": 2}}
    (tmp_path / ".sync-bundles.json").write_text(json.dumps(state))
    for end, text in {"json": '{"keys":[]}', "jwks.json": '{"keys":[]}', "pem": ""}.items():
        (tmp_path / f"example.com.{end}").write_text(text)
    peer.answers += [page(7), *signed(peer, OLD, 2, state="suspended")]
    sync_bundles(peer.url, tmp_path, ["example.com"], once=True)
    assert peer.asked[0]["cursor"] == cursor(7)
    assert files(tmp_path)["example.com.pem"].count("BEGIN CERTIFICATE") == 1


def test_a_damaged_placeholder_is_not_written(peer, folder):
    state = json.loads((file := folder / ".sync-bundles.json").read_text())
    state["placeholder"]["x5c"] = ["AAAA"]
    file.write_text(json.dumps(state))
    with pytest.raises(ClientError, match="is damaged"):
        sync(peer, folder, 2)


# Dies in the middle of writing its nth file.
DIES = """
import os, stat, sys
from feedsite.client import sync_bundles
left = int(sys.argv[3])
def fsync(descriptor):
    global left
    if stat.S_ISREG(os.fstat(descriptor).st_mode) and not (left := left - 1):
        os.truncate(f"/dev/fd/{descriptor}", 10), os._exit(9)
os.fsync = fsync
sync_bundles(sys.argv[1], sys.argv[2], ["example.com"], once=True)
"""


def test_a_kill_leaves_whole_files_and_the_next_run_finishes(peer, folder):
    before, seen = files(folder), []
    for count in (1, 2, 2, 2, 2, 99):
        peer.answers += [page(2, version=2), *signed(peer, NEW, 2)]
        command = [sys.executable, "-c", DIES, peer.url, folder, str(count)]
        status = subprocess.run(command, cwd=ROOT, env=clean_environment()).returncode
        seen.append((status, files(folder)))
    after = seen[-1][1]
    assert [status for status, _ in seen] == [9] * 5 + [0]
    assert not before.items() & after.items()
    assert all(text in (before[name], after[name]) for _, it in seen for name, text in it.items())


@pytest.mark.parametrize(
    "names",
    [["../out"], ["a/b"], [".."], [".sync-bundles"], [""], ["x" * 231], ["a", "a.jwks"], "a"],
)
def test_a_name_cannot_lead_out_of_the_folder_or_onto_another_file(peer, tmp_path, names):
    with pytest.raises(ClientError):
        sync_bundles(peer.url, tmp_path / "trust", names, once=True)
    assert (list(tmp_path.iterdir()), peer.asked) == ([], [])


@pytest.mark.portable
def test_the_command_follows_a_revocation_and_outlasts_the_node(make_node, tmp_path):
    node, names = make_node().start("--demo"), ["prod.example.com", "staging.example.com"]
    trusted, reloads, log = (
        tmp_path / "prod.example.com.jwks.json",
        tmp_path / "n",
        tmp_path / "log",
    )
    binding = resolve(node.url, names[0]).claims["binding_id"]
    command = [*MANAGE, "sync-bundles", node.url, tmp_path, *names, "--exec", f"echo >> {reloads}"]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=clean_environment(), stderr=errors) as process,
    ):
        try:
            eventually(reloads.exists)
            assert [*map(is_placeholder, written(tmp_path, names[1])["keys"])] == [True]
            node.kill()
            eventually(lambda: "Cannot reach" in log.read_text())
            assert "demo" in trusted.read_text()
            node.directory("revoke", binding, "--reason", "Its key leaked.")
            node.start()
            eventually(lambda: reloads.read_text() == "\n\n")
        finally:
            process.kill()
    assert (trusted.read_text(), trusted.stat().st_mode & 0o004) == ('{"keys":[]}', 0o004)

    printed = json.loads(node.run("resolve", node.url, names[0], "--json").stdout)
    assert (printed["claims"]["state"], printed["bundle"]) == ("revoked", None)
    last = node.directory("show", binding)["history"][-1]
    assert (last["change"], last["by"], last["reason"]) == ("revoked", "command", "Its key leaked.")
