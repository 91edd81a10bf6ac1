"""Writes while a backup's snapshot stays open."""

import subprocess

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe
from tests.support.node import MANAGE

HOLD = """
from changes.backends import backend
from changes.models import Event
with backend.transactions.snapshot():
    print(Event.objects.exists(), flush=True)
    input()
"""


def run(bench):
    for name, url in [("PostgreSQL", bench.database()), ("SQLite", None)]:
        node = bench.node(url).start()
        writes = Load(node.url, data.POST, node.register())
        usual = writes.run(bench.scaled(10))
        command = [*MANAGE, "shell", "--no-imports", "--command", HOLD]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=node.environment(), **pipes) as backup:
            assert backup.stdout.readline() == "True\n"
            parts = [writes.run(bench.scaled(10)) for _ in range(3)]
            backup.communicate("\n")
        mean = sum(part.rate for part in parts) / len(parts)
        say(f"{name}: usually", describe(usual))
        say(f"{name}: over 30 s of a snapshot", f"{mean:,.0f}/s, {mean / usual.rate:.0%}")
        say(
            f"{name}: in its last 10 s", f"{describe(parts[-1])}, {parts[-1].rate / usual.rate:.0%}"
        )
        node.stop()
