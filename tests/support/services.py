"""Other servers, on loopback, for as long as a test needs them."""

import subprocess
from contextlib import contextmanager

from tests.support.waiting import eventually, listening


@contextmanager
def running(command, port, **options):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: listening(port) or process.poll() is not None, 120)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        process.wait()
