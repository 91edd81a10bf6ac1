"""Load from wrk, on loopback."""

import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import program


class Result(NamedTuple):
    # Successful answers a second, and the share of the others.
    rate: float
    refused: float


@dataclass
class Load:
    url: str
    requests: list
    headers: dict = field(default_factory=dict)
    clients: int = 8
    # How many client addresses take turns in X-Forwarded-For.
    addresses: int = 0

    def run(self, seconds):
        headers = {"Content-Type": "application/json", "Accept": "application/json", **self.headers}
        with tempfile.NamedTemporaryFile("w") as file:
            print(*self.requests, sep="\n", file=file, flush=True)
            command = [program("wrk"), "-t1", f"-c{self.clients}", f"-d{seconds}", "--timeout=30"]
            command += [f"--header={name}: {value}" for name, value in headers.items()]
            command += ["-s", Path(__file__).with_name("wrk.lua"), self.url, "--", file.name]
            command.append(str(self.addresses))
            output = subprocess.check_output(command, text=True)
        answers, refused, broken, micros = map(int, output.split()[-4:])
        return Result((answers - refused) * 1e6 / micros, (refused + broken) / max(answers, 1))


def compare(loads, seconds, rounds):
    """The median result of each load, over rounds that take them in turn."""
    for load in loads.values():
        load.run(1)
    rounds = [{name: load.run(seconds) for name, load in loads.items()} for _ in range(rounds)]
    return {
        name: Result(
            statistics.median(results[name].rate for results in rounds),
            max(results[name].refused for results in rounds),
        )
        for name in loads
    }


def describe(result):
    return f"{result.rate:,.0f}/s" + (f" ({result.refused:.1%} refused)" if result.refused else "")
