from tests.benchmarks import bulk


def run(bench):
    bulk.run(bench, "SQLite")
