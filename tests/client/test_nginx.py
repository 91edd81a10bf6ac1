"""Real nginx, set up as the manual says, follows a suspension with `sync-bundles` alone."""

import os
import shlex
import socket
import ssl
import subprocess
from contextlib import ExitStack

import pytest
from cryptography.hazmat.primitives import serialization as s

from tests.directory.making import authority, bundle, certificate, issue, new_key
from tests.support.docs import code_blocks
from tests.support.environment import POSTGRES_URL, clean_environment
from tests.support.node import MANAGE
from tests.support.programs import program
from tests.support.services import children, running
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.skipif(bool(POSTGRES_URL), reason="the same on any database")

NAME = "prod.example.com"


def write_pair(stem, key, certificate):
    private = key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    stem.with_suffix(".key").write_bytes(private)
    stem.with_suffix(".crt").write_bytes(certificate.public_bytes(s.Encoding.PEM))


class Workload:
    """It offers the last TLS session in which it was admitted."""

    def __init__(self, folder, port, root_key):
        write_pair(folder / "svid", key := new_key(), issue(key, root_key, NAME))
        self.port, self.session, self.has_resumed = port, None, False
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.context.check_hostname, self.context.verify_mode = False, ssl.CERT_NONE
        self.context.load_cert_chain(folder / "svid.crt", folder / "svid.key")

    def status(self):
        with (
            socket.create_connection(("127.0.0.1", self.port), timeout=30) as plain,
            self.context.wrap_socket(plain, session=self.session) as tls,
        ):
            tls.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
            status, self.has_resumed = int(tls.recv(4096).split()[1]), tls.session_reused
            if status == 200:
                self.session = tls.session
        return status


def nginx_command(folder, port, resuming_port):
    """The manual's server, and one that leaves out its advice on sessions."""
    [site] = code_blocks("site/bundles.md", "nginx")
    site = site.replace("/var/lib/feedsite", str(folder)).replace("/etc/ssl", str(folder))
    site = site.replace("proxy_pass http://127.0.0.1:3000", "return 200")
    resuming = site.replace("cache off", "cache shared:s:1m").replace("tickets off", "tickets on")
    resuming = resuming.replace("listen 443", f"listen 127.0.0.1:{resuming_port}")
    site = site.replace("listen 443", f"listen 127.0.0.1:{port}")
    write_pair(folder / "service", key := new_key(), certificate(key))
    # Unlike nginx's own key, one in a file outlives a reload.
    (folder / "tickets").write_bytes(os.urandom(80))
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    http = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    http += f"access_log off; ssl_session_ticket_key {folder}/tickets; {site} {resuming}"
    main = f"daemon off; pid {folder}/pid; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ {http} }}")
    return [program("nginx"), "-e", str(folder / "errors"), "-c", str(folder / "nginx.conf")]


def sync_commands(folder, url, nginx):
    [recipe] = [it for it in code_blocks("site/bundles.md", "sh") if "nginx -s reload" in it]
    recipe = recipe.replace("https://example.org/feeds", url).replace("\\\n", "")
    recipe = recipe.replace("/var/lib/feedsite", str(folder))
    recipe = recipe.replace("nginx -s", f"{' '.join(nginx)} -s")
    return [[*MANAGE, *shlex.split(line, comments=True)[1:]] for line in recipe.splitlines()]


def test_a_client_is_admitted_until_a_suspension_and_again_after_it(make_node, tmp_path):
    ports, root_key, other_key = (free_port(), free_port()), new_key(), new_key()
    nginx, node = nginx_command(tmp_path, *ports), make_node().start("--demo")
    [(binding,)] = node.sql(f"SELECT id FROM directory_binding WHERE trust_domain = '{NAME}'")
    workload, resuming = (Workload(tmp_path, port, root_key) for port in ports)

    def set_authority(key):
        data = bundle(authority(issue(key, key, NAME))).decode()
        node.run("directory", "set-bundle", binding, "-", input=data)

    def until_reloaded(change):
        old = set(eventually(lambda: children(server.pid)))
        change()
        eventually(lambda: (now := children(server.pid)) and old.isdisjoint(now))

    set_authority(root_key)
    first, follow = sync_commands(tmp_path, node.url, nginx)
    subprocess.run(first, env=clean_environment(), check=True)
    with running(nginx, ports[0]) as server, ExitStack() as stack:

        def start_syncing():
            sync = stack.enter_context(subprocess.Popen(follow, env=clean_environment()))
            stack.callback(sync.kill)

        until_reloaded(start_syncing)
        assert [it.status() for it in (workload, resuming) * 2] == [200] * 4
        assert (workload.has_resumed, resuming.has_resumed) == (False, True)

        until_reloaded(lambda: node.directory("suspend", binding))
        assert (workload.status(), resuming.status()) == (400, 400)

        until_reloaded(lambda: node.directory("activate", binding))
        assert (workload.status(), resuming.status()) == (200, 200)

        # A new authority with the old one's name is why the manual turns resumption off.
        until_reloaded(lambda: set_authority(other_key))
        assert workload.status() == 400
