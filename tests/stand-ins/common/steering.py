"""What the stand-ins share: a server that may meet killed clients, and a test's way to steer."""

import json
import socket
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        # Tests kill clients in the middle of requests.
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Unbuffered, so that a request that is passed on still has its body.
    rbufsize = 0

    def body(self):
        sent, length = b"", int(self.headers.get("Content-Length", 0))
        while len(sent) < length and (more := self.rfile.read(length - len(sent))):
            sent += more
        return sent.decode()

    def reply(self, status, value):
        text = b"" if status == 204 else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text)

    def pass_on(self, address, path):
        """Hands the connection to another server, as an ingress does. WebSockets go through."""
        self.close_connection = True
        try:
            far = socket.create_connection(address)
        except OSError:
            return self.reply(502, "no upstream")
        if "Upgrade" not in self.headers:
            del self.headers["Connection"]
            self.headers["Connection"] = "close"
        head = "".join(f"{name}: {value}\r\n" for name, value in self.headers.items())
        far.sendall(f"{self.command} {path} HTTP/1.1\r\n{head}\r\n".encode())
        threading.Thread(target=pump, args=(self.connection, far), daemon=True).start()
        pump(far, self.connection)

    def do_GET(self):
        self.serve()

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def pump(source, sink):
    try:
        while data := source.recv(65536):
            sink.sendall(data)
    except OSError:
        pass


def steer(control, tick, *servers, pause=0.01):
    """Serves, keeps time, and calls a method of `control` for each line of stdin."""

    def keep_time():
        while True:
            time.sleep(pause)
            with control.lock:
                try:
                    tick()
                except Exception:
                    control.misuses.append(traceback.format_exc())

    for task in (keep_time, *(server.serve_forever for server in servers)):
        threading.Thread(target=task, daemon=True).start()
    for line in sys.stdin:
        name, arguments = json.loads(line)
        with control.lock:
            print(json.dumps(getattr(control, name)(**arguments)), flush=True)
