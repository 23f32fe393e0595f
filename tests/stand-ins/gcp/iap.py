"""Identity-Aware Proxy's TCP forwarding: a WebSocket whose messages each start with a tag."""

import base64
import contextlib
import hashlib
import socket
import struct
import threading
from urllib.parse import parse_qsl, urlsplit

from errors import Refusal

PROTOCOL, CONNECTED, DATA, ACKNOWLEDGEMENT = "relay.tunnel.cloudproxy.app", 1, 4, 7
BINARY, CLOSE, MAX_DATA = 2, 8, 16384
# It sends no more than this beyond what the client has acknowledged.
WINDOW = 1 << 18


class Tunnel:
    def __init__(self, client, record):
        self.client, self.record, self.changed = client, record, threading.Condition()

    def send(self, kind, data):
        size = bytes([len(data)]) if len(data) < 126 else struct.pack(">BH", 126, len(data))
        self.client.sendall(bytes([0x80 | kind]) + size + data)

    def read(self, size):
        data = self.client.recv(size, socket.MSG_WAITALL) if size else b""
        if len(data) < size:
            raise ConnectionResetError
        return data

    def receive(self):
        first, second = self.read(2)
        size = second & 127
        if size >= 126:
            size = int.from_bytes(self.read(2 if size == 126 else 8), "big")
        mask = (self.read(4) * (size // 4 + 1))[:size]
        data = int.from_bytes(self.read(size), "big") ^ int.from_bytes(mask, "big")
        return first & 15, data.to_bytes(size, "big")

    def to_client(self, server):
        record = self.record
        with contextlib.suppress(OSError):
            while data := server.recv(MAX_DATA):
                with self.changed:
                    self.changed.wait_for(lambda: record["sent"] - record["acknowledged"] < WINDOW)
                    record["sent"] += len(data)
                self.send(BINARY, struct.pack(">HI", DATA, len(data)) + data)
            self.send(CLOSE, struct.pack(">H", 1000))

    def to_server(self, server, misuses):
        while (message := self.receive())[0] != CLOSE:
            tag, rest = int.from_bytes(message[1][:2], "big"), message[1][2:]
            number = int.from_bytes(rest if tag == ACKNOWLEDGEMENT else rest[:4], "big")
            if tag == DATA and number == len(rest) - 4 <= MAX_DATA:
                server.sendall(rest[4:])
            elif tag == ACKNOWLEDGEMENT and len(rest) == 8 and number <= self.record["sent"]:
                with self.changed:
                    self.record["acknowledged"] = number
                    self.changed.notify()
            else:
                misuses.append(f"IAP got the message {message[1][:12]!r}")


def destination(world, email, query):
    """Its address, or the code and reason with which the tunnel closes."""
    instance = world.instances.get(
        "projects/{project}/zones/{zone}/instances/{instance}".format(**query)
    )
    if not world.logins.may(email, query["project"], "iap."):
        return 4033, "not authorized"
    if not instance:
        return 4047, "Failed to lookup instance"
    if instance["status"] != "RUNNING" or not {"iap", "ssh"} & {*world.settings.firewall}:
        return 4003, "failed to connect to backend"
    return instance["networkInterfaces"][0]["networkIP"], int(query["port"])


def serve(handler, control):
    headers, query = handler.headers, dict(parse_qsl(urlsplit(handler.path).query))
    handler.close_connection = True
    if (headers["Origin"], headers["Sec-WebSocket-Protocol"]) != ("bot:iap-tunneler", PROTOCOL):
        control.misuses.append("a tunnel lacks IAP's origin or protocol")
        return handler.reply(400, {})
    with control.lock:
        try:
            email = control.logins.owner(headers.get("Authorization", "").removeprefix("Bearer "))
        except Refusal as refusal:
            return handler.reply(refusal.status, refusal.body())
        where = destination(control.world, email, query)
        record = {"caller": email, "instance": query["instance"], "sent": 0, "acknowledged": 0}
        control.world.tunnels.append(record)
    key = f"{headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
    handler.send_response(101)
    handler.send_header("Upgrade", "websocket")
    handler.send_header("Connection", "Upgrade")
    handler.send_header("Sec-WebSocket-Protocol", PROTOCOL)
    accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
    handler.send_header("Sec-WebSocket-Accept", accept.decode())
    handler.end_headers()
    tunnel = Tunnel(handler.connection, record)
    if isinstance(where[0], int):
        return tunnel.send(CLOSE, struct.pack(">H", where[0]) + where[1].encode())
    with socket.create_connection(where) as server, contextlib.suppress(OSError):
        tunnel.send(BINARY, struct.pack(">HI", CONNECTED, 3) + b"sid")
        threading.Thread(target=tunnel.to_client, args=(server,), daemon=True).start()
        try:
            tunnel.to_server(server, control.misuses)
        finally:
            server.shutdown(socket.SHUT_RDWR)
