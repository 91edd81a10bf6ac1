"""`POST /notes`, `import` and `baseline` beside the first release."""

import subprocess

from tests.benchmarks import bulk, data
from tests.benchmarks.bench import say
from tests.benchmarks.load import Load, describe
from tests.support.environment import ROOT

FIRST_RELEASE = "a959641"


def install(bench):
    checkout = bench.folder / "checkout"
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, checkout], check=True)
    subprocess.run(["git", "-C", checkout, "checkout", "--quiet", FIRST_RELEASE], check=True)
    return bench.environment("released", checkout) / "feedsite"


def pair(bench, database, program):
    nodes = {"now": bench.node(database()), "released": bench.node(database())}
    nodes["released"].manage = [program]
    return nodes


def posts(bench, name, nodes):
    loads = {n: Load(node.start().url, data.POST, node.register()) for n, node in nodes.items()}
    now, released = bench.compare(loads, rounds=5).values()
    result = f"{describe(now)} against {describe(released)}: {now.rate / released.rate:.2f}"
    say(f"{name}: POST, 8 clients", result)
    for node in nodes.values():
        node.stop()


def commands(name, nodes, file, count):
    def compare(*arguments):
        now, released = (
            bulk.timed(node, f"{name}, {which}", count, *arguments) for which, node in nodes.items()
        )
        say(f"{name}: {arguments[0]}, times the release's rate", f"{released / now:.2f}")
        for node in nodes.values():
            assert node.sql("SELECT count(*) FROM changes_event")[0][0] >= count * 0.98

    for node in nodes.values():
        node.run("migrate")
    compare("import", file)
    for node in nodes.values():
        for table in ("changes_event", "changes_scopeentry"):
            is_postgresql = node.variables["DATABASE_URL"]
            node.sql(f"TRUNCATE {table}" if is_postgresql else f"DELETE FROM {table}")
        data.settle(node)
    compare("baseline")


def run(bench):
    program, count = install(bench), bench.scaled(100_000)
    file = data.write_export(bench.folder / "records", count)
    for name, database in [("PostgreSQL", bench.database), ("SQLite", lambda: None)]:
        posts(bench, name, pair(bench, database, program))
        commands(name, pair(bench, database, program), file, count)
