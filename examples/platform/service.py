"""A small service that keeps clusters. It stands in for yours until the plugin speaks to that.

It starts no Ray: a cluster is `running` one second after it was made or restarted.
Each request needs the header `Authorization: Bearer TOKEN`. Clusters are kept only in memory.

    GET    /clusters/NAME                          {spec, tags, version, state, dashboard}
    PUT    /clusters/NAME {spec, tags, version}    409 unless `version` is its own, or null if new
    DELETE /clusters/NAME
"""

import argparse
import hmac
import json
import os
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any
from urllib.parse import urlsplit

START_SECONDS = 1
MAX_BODY_BYTES = 1 << 20

Json = dict[str, Any]


def answer(clusters: dict[str, Json], method: str, path: str, wish: Json) -> tuple[int, object]:
    known = clusters.get(path, {})
    if method == "PUT" and path.startswith("/clusters/"):
        if wish["version"] != known.get("version"):
            return 409, "the cluster has another version"
        keeps_running = known and known["spec"]["image"] == wish["spec"]["image"]
        since = known["since"] if keeps_running else time.time()
        clusters[path] = {**wish, "version": known.get("version", 0) + 1, "since": since}
        return 200, None
    if not known:
        return 404, "there is no such cluster"
    if method == "DELETE":
        return 200, clusters.pop(path)
    state = "running" if time.time() > known["since"] + START_SECONDS else "starting"
    return 200, {**known, "state": state, "dashboard": None}


def handler(token: str) -> type[BaseHTTPRequestHandler]:
    clusters: dict[str, Json] = {}

    class Handler(BaseHTTPRequestHandler):
        def outcome(self) -> tuple[int, object]:
            body = self.rfile.read(min(int(self.headers.get("Content-Length", 0)), MAX_BODY_BYTES))
            given = self.headers.get("Authorization", "")
            if not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
                return 401, "the token is wrong"
            return answer(clusters, self.command, self.path, json.loads(body or "{}"))

        def serve(self) -> None:
            try:
                status, reply = self.outcome()
            except (KeyError, TypeError, ValueError) as error:
                status, reply = 400, f"the request is malformed: {error!r}"
            data = json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_PUT = do_DELETE = serve

    return Handler


def main() -> None:
    parser = argparse.ArgumentParser(description="Keep clusters. The token is $SERVICE_TOKEN.")
    parser.add_argument("url", help="where to listen, such as http://127.0.0.1:8700")
    url = urlsplit(parser.parse_args().url)
    token = os.environ.get("SERVICE_TOKEN") or parser.error("SERVICE_TOKEN is not set")
    HTTPServer((url.hostname or "127.0.0.1", url.port or 80), handler(token)).serve_forever()


if __name__ == "__main__":
    main()
