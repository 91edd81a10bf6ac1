"""A host that runs `upkeep`, with a network path of its own to each server."""

import json
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.environment import ROOT, clean_environment
from tests.support.services import Relay

CONNECTIONS = 4
ESTABLISHED = "01"
PROJECT = Path(__file__).with_name("project")


class Host:
    def __init__(self, stack, site):
        self.site, self.process = site, None
        self.relays = {name: stack.enter_context(Relay(port)) for name, port in site.ports.items()}
        stack.callback(self.kill)

    def run(self, *arguments):
        site, ports = self.site, {name: relay.port for name, relay in self.relays.items()}
        soak = {
            "database": site.settings | {"PORT": ports["database"]},
            "connections": CONNECTIONS,
            "received": str(site.received),
        }
        if site.uses_redis:
            soak["state_url"] = f"redis://127.0.0.1:{ports['redis']}/0"
        else:
            soak["state_dir"] = tempfile.mkdtemp(dir=site.folder)
        environment = clean_environment(
            SOAK=json.dumps(soak),
            PYTHONPATH=ROOT,
            DJANGO_SETTINGS_MODULE="settings",
            # Not in the mirror's URL, which must be the same on both hosts.
            PGPORT=ports["destination"],
        )
        command = [sys.executable, "-m", "django", *arguments, "--skip-checks"]
        return subprocess.Popen(
            command, cwd=PROJECT, env=environment, stdout=site.log, stderr=site.log
        )

    def supervise(self):
        """Starts `upkeep` unless it is running, as a platform would."""
        if not self.process or self.process.poll() is not None:
            self.process = self.run("upkeep")

    def kill(self):
        if self.process:
            self.process.kill(), self.process.wait()

    def heal(self):
        """Connections that have gone silent stay so."""
        self.process.send_signal(signal.SIGCONT)
        for relay in self.relays.values():
            relay.is_cut = False
        self.supervise()

    def connections(self):
        """How many its `upkeep` has open to the database."""
        files = set()
        with suppress(OSError):
            for link in Path(f"/proc/{self.process.pid}/fd").iterdir():
                with suppress(OSError):
                    files.add(str(link.readlink()))
        sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines()[1:])
        port = f":{self.relays['database'].port:04X}"
        inodes = {it[9] for it in sockets if it[2].endswith(port) and it[3] == ESTABLISHED}
        return len(files.intersection(f"socket:[{it}]" for it in inodes))
