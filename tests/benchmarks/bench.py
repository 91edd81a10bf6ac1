"""What every section needs: nodes, their memory, and a line of output."""

import itertools
import subprocess
import venv

from tests.benchmarks.load import compare
from tests.support.databases import new_database
from tests.support.environment import ROOT
from tests.support.node import Node


class Bench:
    def __init__(self, folder, server, stack, scale, chart):
        folder.mkdir()
        self.folder, self.server, self.stack, self.scale = folder, server, stack, scale
        self.chart = chart
        self.numbers = itertools.count()

    def scaled(self, amount):
        return max(1, round(amount * self.scale))

    def rounds(self, database):
        """For long measurements. The targets are for PostgreSQL, so SQLite gets one."""
        return self.scaled(3) if database == "PostgreSQL" else 1

    def compare(self, loads, rounds=3):
        return compare(loads, seconds=3 if self.scale > 0.1 else 1, rounds=self.scaled(rounds))

    def database(self):
        return self.stack.enter_context(new_database(self.server.url))

    def environment(self, name, *packages):
        """The programs' folder of a new virtual environment, with the versions that we test."""
        venv.create(folder := self.folder / name, with_pip=True)
        install = [folder / "bin/pip", "install", "-qqq", "--constraint", "constraints.txt"]
        subprocess.run([*install, *packages], cwd=ROOT, check=True)
        return folder / "bin"

    def node(self, database_url, **variables):
        node = Node(self.folder / f"node{next(self.numbers)}", database_url, **variables)
        self.stack.callback(node.kill)
        return node


def say(case, result):
    print(f"{case:<52} {result}", flush=True)
