"""`POST /notes` beside the last release."""

import subprocess

from tests.benchmarks import data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe
from tests.support.environment import ROOT

LAST_RELEASE = "a959641"


def run(bench):
    checkout = bench.folder / "checkout"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, checkout], check=True)
    subprocess.run(["git", "-C", checkout, "checkout", "--quiet", LAST_RELEASE], check=True)
    program = bench.environment("released", checkout) / "feedsite"
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        nodes = {"now": bench.node(database()), "released": bench.node(database())}
        nodes["released"].manage = [program]
        loads = {n: Load(node.start().url, data.POST, node.register()) for n, node in nodes.items()}
        now, released = bench.compare(loads, rounds=5).values()
        result = f"{describe(now)} against {describe(released)}: {now.rate / released.rate:.2f}"
        say(f"{name}: POST, 8 clients", result)
