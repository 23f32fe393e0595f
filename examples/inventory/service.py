"""A small service that lends SSH hosts. It stands in for yours until the plugin speaks to that.

Each request needs the header `Authorization: Bearer TOKEN`. Leases are kept only in memory.

    GET    /leases?cluster=NAME[&after=ID]        {"leases": [...], "next": ID or null}
    POST   /leases {cluster, name, pool, tags}    the lease of that name, or 409 with no host free
    PATCH  /leases/ID {tags}                      sets these tags and keeps the others
    DELETE /leases/ID
"""

import argparse
import hmac
import json
import os
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

# So small that every list has several pages.
PAGE_SIZE = 1
MAX_BODY_BYTES = 1 << 20

Json = dict[str, Any]


class Leases:
    def __init__(self, hosts: list[str]) -> None:
        self.pools = {host.partition("=")[0]: host.partition("=")[2] for host in hosts}
        self.by_id: dict[str, Json] = {}
        self.lock = threading.Lock()

    def page(self, query: dict[str, str]) -> Json:
        found = [
            lease
            for lease_id, lease in sorted(self.by_id.items())
            if lease["cluster"] == query["cluster"] and lease_id > query.get("after", "")
        ]
        last = found[PAGE_SIZE - 1]["id"] if len(found) > PAGE_SIZE else None
        return {"leases": found[:PAGE_SIZE], "next": last}

    def lend(self, wish: Json) -> tuple[int, object]:
        for lease in self.by_id.values():
            if (lease["cluster"], lease["name"]) == (wish["cluster"], wish["name"]):
                return 200, lease
        taken = {lease["address"] for lease in self.by_id.values()}
        for address, pool in self.pools.items():
            if address not in taken and wish.get("pool") in (None, pool):
                lease = {**wish, "id": uuid.uuid4().hex[:8], "address": address, "state": "ready"}
                self.by_id[lease["id"]] = lease
                return 201, lease
        return 409, "no host is free"

    def answer(self, method: str, target: str, body: Json) -> tuple[int, object]:
        url = urlsplit(target)
        match method, url.path.split("/")[1:]:
            case "GET", ["leases"]:
                return 200, self.page(dict(parse_qsl(url.query)))
            case "POST", ["leases"]:
                return self.lend(body)
            case "PATCH", ["leases", lease_id] if lease_id in self.by_id:
                self.by_id[lease_id]["tags"].update(body["tags"])
                return 200, self.by_id[lease_id]
            case "DELETE", ["leases", lease_id] if lease_id in self.by_id:
                return 200, self.by_id.pop(lease_id)
        return 404, "there is no such lease"


def handler(leases: Leases, token: str) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        def outcome(self) -> tuple[int, object]:
            length = min(int(self.headers.get("Content-Length", 0)), MAX_BODY_BYTES)
            body = self.rfile.read(length)
            given = self.headers.get("Authorization", "")
            if not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                return 401, "the token is wrong"
            with leases.lock:
                return leases.answer(self.command, self.path, json.loads(body or "{}"))

        def serve(self) -> None:
            try:
                status, reply = self.outcome()
            except (KeyError, TypeError, ValueError) as error:
                status, reply = 400, f"the request is malformed: {error!r}"
            data = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PATCH = do_DELETE = serve

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description="Lend SSH hosts. The token is $SERVICE_TOKEN.")
    parser.add_argument("url", help="where to listen, such as http://127.0.0.1:8700")
    parser.add_argument("hosts", nargs="+", metavar="ADDRESS[=POOL]")
    args = parser.parse_args()
    token = os.environ.get("SERVICE_TOKEN") or parser.error("SERVICE_TOKEN is not set")
    url = urlsplit(args.url)
    address = (url.hostname or "127.0.0.1", url.port or 80)
    ThreadingHTTPServer(address, handler(Leases(args.hosts), token)).serve_forever()


if __name__ == "__main__":
    main()
