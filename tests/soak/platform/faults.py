"""The faults. Those of the network and the hosts last until `heal`."""

import signal
import time
from contextlib import contextmanager

from redis import Redis

from tests.soak.platform.site import query


class Faults:
    def __init__(self, site, checker, dice):
        self.site, self.checker, self.dice = site, checker, dice
        self.restores = [self.promote_level_standby, self.promote_late_standby, self.load_dump]
        self.redis = [self.cut_off_redis, self.empty_redis]
        self.quick = [self.cut_off_database, self.cut_off_destination, self.silence]
        self.quick += [self.lose_host, self.kill, self.stop, self.freeze, self.heal_host]

    def heal(self):
        for host in self.site.hosts:
            host.heal()

    def drop_silent_connections(self):
        for host in self.site.hosts:
            for relay in host.relays.values():
                relay.drop_muted()

    def cut_off_database(self):
        self._cut("database")

    def cut_off_destination(self):
        self._cut("destination")

    def cut_off_redis(self):
        self._cut("redis")

    def silence(self):
        for relay in self._host().relays.values():
            relay.mute_all()

    def lose_host(self):
        """No server hears that its connections have ended."""
        for relay in (host := self._host()).relays.values():
            relay.mute_all()
        host.kill(), host.supervise()

    def kill(self):
        (host := self._host()).kill()
        host.supervise()

    def stop(self):
        self._host().process.terminate()

    def freeze(self):
        self._host().process.send_signal(signal.SIGSTOP)

    def heal_host(self):
        self._host().heal()

    def empty_redis(self):
        with Redis("127.0.0.1", self.site.ports["redis"]) as redis:
            redis.flushall()

    def promote_level_standby(self):
        with self.site.writing:
            self._promote(seconds_behind=0)

    def promote_late_standby(self):
        self._promote(seconds_behind=self.dice.uniform(0.3, 1))

    def load_dump(self):
        site, server = self.site, self.site.server
        server.run("pg_dump", "-Fc", "-Z0", "--no-sync", "-f", "dump", site.url)
        with self._restoring(seconds_behind=self.dice.uniform(0, 1)):
            query(server.url, "DROP DATABASE shop WITH (FORCE)")
            query(server.url, "CREATE DATABASE shop")
            server.run("pg_restore", "-d", site.url, "dump")

    def _promote(self, seconds_behind):
        self.site.server.copy()
        with self._restoring(seconds_behind):
            self.site.server.become_standby()
            self.site.server.promote()

    @contextmanager
    def _restoring(self, seconds_behind):
        time.sleep(seconds_behind)
        with self.site.writing:
            before = self.checker.before_restore()
            yield
            self.checker.after_restore(*before)

    def _cut(self, server):
        relay = self._host().relays[server]
        relay.is_cut = True
        relay.mute_all()

    def _host(self):
        host = self.dice.choice(self.site.hosts)
        self.site.note(f"on {host.process.pid}")
        return host
