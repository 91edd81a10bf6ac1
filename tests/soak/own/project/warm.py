"""Starts Django once, and forks for each job on its standard input. It answers with the pid."""

import gc
import json
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import django
from django.conf import settings
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connection

# Each job would otherwise import these anew.
PRELOADED = [
    "urls",
    "changes.upkeep",
    "changes.management.commands.verify_feed",
    "changes.webhooks.sender",
    "django.core.management.commands.migrate",
    "shop.writing",
    "trap",
]


class Handler(WSGIRequestHandler):
    def log_message(self, *args):
        pass


def serve():
    """Every release accepts on the soak's one socket, as if behind a load balancer."""
    server = WSGIServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.server_name, server.server_port = "127.0.0.1", 0
    server.setup_environ()
    server.set_app(get_wsgi_application())
    listener = socket.socket(fileno=settings.SOAK["listener"])
    while True:
        client, address = listener.accept()
        with client, suppress(OSError):
            Handler(client, address, server)


def upkeep(database=None, state=None):
    if database:
        connection.settings_dict["NAME"], settings.CHANGES_STATE_DIR = database, state
    call_command("upkeep", skip_checks=True)


def trapped(job, port, trap):
    """A server or an upkeep that is to be halted. The port is that of a proxy."""
    haste = import_module("haste")
    haste.override(haste.IDLENESS)
    if port:
        connection.settings_dict["PORT"] = port
    import_module("trap").Trap(**trap).set()
    {"serve": serve, "upkeep": upkeep}[job]()


def manage(*arguments):
    call_command(*arguments, skip_checks=True)


def write(function):
    getattr(import_module("shop.writing"), function)()


def work(job, arguments, output):
    """In the child. A job with an output file ends it with the line `done` if it succeeds."""
    try:
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND) if output else 2, 1)
        {it.__name__: it for it in (serve, upkeep, trapped, manage, write)}[job](*arguments)
        print("done")
    except BaseException:
        traceback.print_exc(file=sys.stdout)
    finally:
        sys.stdout.flush()
        os._exit(0)


def main():
    django.setup()
    import_module("haste").shorten_times()
    for name in PRELOADED:
        import_module(name)
    gc.freeze()
    for line in sys.stdin:
        # Not before now, so that the soak has had time to get a handle on each child.
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        print(os.fork() or work(*json.loads(line)), flush=True)
    # The soak has gone. This process leads a group that holds only its own children.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
