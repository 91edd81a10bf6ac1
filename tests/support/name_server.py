"""A DNS server on loopback, answering from a dict."""

import socketserver
import threading
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        wire, socket = self.request
        zone, query = self.server, dns.message.from_wire(wire)
        name = query.question[0].name.to_text().rstrip(".")
        zone.queries.append(name)
        response = dns.message.make_response(query)
        if zone.failing:
            response.set_rcode(dns.rcode.SERVFAIL)
        elif zone.refers:
            response.authority.append(dns.rrset.from_text("com.", 60, "IN", "NS", "ns.invalid."))
        elif name not in zone.records:
            response.set_rcode(dns.rcode.NXDOMAIN)
        while not zone.failing and (record := zone.records.get(name)):
            kind, *values = record
            response.answer.append(dns.rrset.from_text(f"{name}.", 60, "IN", kind, *values))
            name = values[0].rstrip(".") if kind == "CNAME" and zone.follows_aliases else None
        socket.sendto(response.to_wire(), self.client_address)


class Zone(socketserver.UDPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.port = self.server_address[1]
        self.records, self.queries = {}, []
        self.failing, self.refers, self.follows_aliases = False, False, True

    def publish(self, claim):
        self.records[claim.txt_name] = ("TXT", claim.txt_value)


@contextmanager
def name_server():
    with Zone() as zone:
        threading.Thread(target=zone.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield zone
        finally:
            zone.shutdown()
