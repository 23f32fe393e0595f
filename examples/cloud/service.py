"""An API of virtual machines, played by SSH hosts. It stands in for yours, in memory only.

    POST   /oauth/token                       OAuth2 client credentials, for the client `raylift`

The other requests need the header `Authorization: Bearer TOKEN`.

    GET    /vms?cluster=NAME[&after=ID]       {"vms": [...], "next": ID or null}; new ones come late
    POST   /vms {cluster, name, size, tags}   the operation that makes the machine of that name
    GET    /operations/ID                     {"id", "done"}, and once it is done "vm" or "error"
    PATCH  /vms/ID {tags}                     sets these tags and keeps the others
    DELETE /vms/ID
"""

import argparse
import base64
import hmac
import json
import os
import secrets
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote_plus, urlsplit

CREATE_SECONDS = 0.6
LIST_LAG_SECONDS = 0.3
TOKEN_SECONDS = 30

Json = dict[str, Any]
Reply = tuple[int, object]


@dataclass
class Vm:
    id: str
    address: str
    wish: Json
    made: float

    def age(self) -> float:
        return time.monotonic() - self.made

    def described(self) -> Json:
        state = "running" if self.age() > CREATE_SECONDS else "booting"
        return {"id": self.id, "address": self.address, "state": state, "tags": self.wish["tags"]}

    def operation(self) -> Json:
        done = self.age() > CREATE_SECONDS
        return {"id": f"create-{self.id}", "done": done, "vm": self.id if done else None}


class Api:
    def __init__(self, hosts: list[str], secret: str) -> None:
        self.hosts, self.secret = hosts, secret
        self.vms: dict[str, Vm] = {}
        self.expiries: dict[str, float] = {}

    def issue_token(self, authorization: str) -> Reply:
        login = unquote_plus(base64.b64decode(authorization.removeprefix("Basic ")).decode())
        if not hmac.compare_digest(login.encode(), f"raylift:{self.secret}".encode()):
            return 401, {"error": "invalid_client"}
        token = f"vm-token-{secrets.token_hex()}"
        self.expiries[token] = time.monotonic() + TOKEN_SECONDS
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_SECONDS}

    def page(self, query: dict[str, str]) -> Reply:
        """Each has one machine, so that every list has several pages."""
        own = [vm for vm in self.vms.values() if vm.wish["cluster"] == query["cluster"]]
        ids = sorted(vm.id for vm in own if vm.age() > LIST_LAG_SECONDS)
        ids = [vm_id for vm_id in ids if vm_id > query.get("after", "")]
        vms = [self.vms[vm_id].described() for vm_id in ids[:1]]
        return 200, {"vms": vms, "next": ids[0] if ids[1:] else None}

    def create(self, wish: Json) -> Reply:
        for vm in self.vms.values():
            if all(vm.wish[key] == wish[key] for key in ("cluster", "name")):
                return 200, vm.operation()
        for address in self.hosts:
            if all(vm.address != address for vm in self.vms.values()):
                vm = Vm(f"vm-{secrets.token_hex(4)}", address, wish, time.monotonic())
                return 202, self.vms.setdefault(vm.id, vm).operation()
        return self.operation("refused")

    def operation(self, name: str) -> Reply:
        if vm := self.vms.get(name.removeprefix("create-")):
            return 200, vm.operation()
        return 200, {"id": name, "done": True, "error": "no capacity"}

    def answer(self, method: str, target: str, authorization: str, body: bytes) -> Reply:
        url, expiry = urlsplit(target), self.expiries.get(authorization.removeprefix("Bearer "), 0)
        match method, url.path.split("/")[1:]:
            case "POST", ["oauth", "token"]:
                return self.issue_token(authorization)
            case _ if expiry < time.monotonic():
                return 401, "the token is wrong, or has expired"
            case "GET", ["vms"]:
                return self.page(dict(parse_qsl(url.query)))
            case "POST", ["vms"]:
                return self.create(json.loads(body))
            case "GET", ["operations", name]:
                return self.operation(name)
            case "PATCH", ["vms", vm_id] if vm_id in self.vms:
                self.vms[vm_id].wish["tags"].update(json.loads(body)["tags"])
                return 200, self.vms[vm_id].described()
            case "DELETE", ["vms", vm_id] if vm_id in self.vms:
                return 200, self.vms.pop(vm_id).described()
        return 404, "there is no such machine"


def main() -> None:
    parser = argparse.ArgumentParser(description="The client's secret is $SERVICE_SECRET.")
    parser.add_argument("url", help="where to listen, such as http://127.0.0.1:8700")
    parser.add_argument("hosts", nargs="+", metavar="ADDRESS")
    args = parser.parse_args()
    api = Api(args.hosts, os.environ.get("SERVICE_SECRET") or parser.error("set SERVICE_SECRET"))

    class Handler(BaseHTTPRequestHandler):
        def serve(self) -> None:
            body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), 1 << 20))
            login = self.headers.get("Authorization", "")
            try:
                status, reply = api.answer(self.command, self.path, login, body)
            except (KeyError, TypeError, ValueError):
                status, reply = 400, "the request is malformed"
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = do_PATCH = do_DELETE = serve

    url = urlsplit(args.url)
    HTTPServer((url.hostname or "127.0.0.1", url.port or 80), Handler).serve_forever()


if __name__ == "__main__":
    main()
