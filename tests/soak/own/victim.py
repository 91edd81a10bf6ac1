"""A further server or upkeep, which halts at a chosen database statement."""

import signal

from tests.soak.own.proxy import Proxy
from tests.support.waiting import eventually


class Victim:
    """On PostgreSQL a proxy cuts it off, even within a statement. On SQLite it stops itself."""

    def __init__(self, site, release, job, **trap):
        self.report, database = site.folder / "trapped", site.database
        self.proxy = Proxy(database.settings["PORT"]) if database.is_postgresql else None
        port = self.proxy and self.proxy.port
        self.job = release.fork("trapped", job, port, trap | {"report": self.report})

    def has_halted(self):
        return self.proxy.has_gone_silent.is_set() if self.proxy else self.job.is_stopped()

    def statement(self):
        return self.report.read_text()

    def freeze(self):
        self.job.signal(signal.SIGSTOP)
        eventually(self.job.is_stopped)

    def resume(self):
        self.job.signal(signal.SIGCONT)
        if self.proxy:
            self.proxy.resume()

    def close(self):
        self.job.kill()
        if self.proxy:
            self.proxy.close()
