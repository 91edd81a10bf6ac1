import json
import random
import shlex
import subprocess
import time

import pytest

from tests.support.environment import clean_environment
from tests.support.node import MANAGE
from tests.support.waiting import eventually

pytestmark = pytest.mark.portable


def command(*arguments):
    # A data folder that cannot exist shows that the command needs none.
    environment = clean_environment(FEEDSITE_DATA_DIR="/dev/null/none", NO_PROXY="*")
    return {"args": [*MANAGE, "follow", *map(str, arguments)], "env": environment, "text": True}


def follow(*arguments):
    return subprocess.run(**command(*arguments, "--once"), capture_output=True)


def test_it_prints_json_lines_and_moves_on_only_after_the_handler_succeeds(shared_node, tmp_path):
    arguments = [f"{shared_node.url}/changes", "--state", tmp_path / "state"]
    items, _ = shared_node.items()
    failed = follow(*arguments, "--exec", """! grep -q '"type": "report"'""")
    assert (failed.returncode, "exited with 1" in failed.stderr) == (1, True)
    printed = failed.stdout + follow(*arguments).stdout + follow(*arguments).stdout
    assert [json.loads(line) for line in printed.splitlines()] == items


def test_a_directory_410_is_exit_3_until_there_is_a_resync_command(shared_node, tmp_path):
    arguments = [f"{shared_node.url}/v1/changes", "--state", file := tmp_path / "state"]
    assert follow(*arguments).stdout.count("\n") == 4
    shared_node.run("rotate_epoch", "--reason", "drill", "--no-input")
    before = file.read_bytes()
    assert (follow(*arguments).returncode, file.read_bytes()) == (3, before)
    assert follow(*arguments, "--on-resync", "echo resynced").stdout == "resynced\n"
    assert follow(*arguments).returncode == 0


def test_every_surviving_event_is_handled_through_kills_restarts_429s_and_restores(
    make_node, tmp_path
):
    limits = {"FEEDSITE_LIMIT_READS": "2/s", "FEEDSITE_LIMIT_NOTES": "9999/s"}
    node = make_node(FEEDSITE_RATE_LIMITS="on", **limits).start()
    auth, dice = node.register(), random.Random(5)
    (handled := tmp_path / "handled").touch()
    handler = f"sleep 0.01; cat >> {shlex.quote(str(handled))}"
    arguments = command(f"{node.url}/changes?limit=6", "--state", tmp_path / "s", "--exec", handler)
    upsets = [
        lambda: node.run("backup", tmp_path / "backup"),
        lambda: (node.stop(), node.start()),
        lambda: node.run("rotate_epoch", "--reason", "drill", "--no-input"),
        lambda: node.run("restore", tmp_path / "backup", "--no-input"),
    ]
    for upset in upsets:
        follower = subprocess.Popen(**arguments, stdout=subprocess.DEVNULL)
        try:
            upset()
            size = handled.stat().st_size
            for _ in range(8):
                node.post(auth)
            eventually(lambda size=size: handled.stat().st_size > size, 90)
            time.sleep(dice.random() / 10)
        finally:
            follower.kill()
            follower.wait()

    subprocess.run(**arguments | {"args": [*arguments["args"], "--once"]}, check=True)
    seen = {json.loads(line)["id"] for line in handled.read_text().splitlines()}
    surviving = {uid for (uid,) in node.sql("SELECT uid FROM notes_note")}
    assert 8 <= len(surviving) < 32
    assert surviving <= seen
    assert " 429 " in node.log.read_text()
