"""What the stand-ins share: a server that may meet killed clients, and a test's way to steer."""

import json
import socket
import sys
import threading
import time
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Control:
    """What a test may call on every stand-in."""

    def __init__(self, settings):
        self.settings, self.lock = settings, threading.Lock()
        self.faults, self.log, self.misuses = [], [], []

    def set(self, **settings):
        for name, value in settings.items():
            assert hasattr(self.settings, name), f"there is no setting `{name}`"
            setattr(self.settings, name, value)

    def fault(self, method, kinds):
        """The next calls whose method has this text meet these, one each. A kind is a status,
        "lose" (no reply), "none", or one that the stand-in has of its own."""
        self.faults += [(method, kind) for kind in kinds]

    def next_fault(self, method):
        for index, (text, _) in enumerate(self.faults):
            if text in method:
                return self.faults.pop(index)[1]
        return None

    def take_log(self):
        log, self.log = self.log, []
        return log

    def state(self):
        return {"faults": self.faults, "misuses": self.misuses}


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
        self.send(status, b"" if status == 204 else json.dumps(value).encode(), "application/json")

    def send(self, status, text, kind, headers=()):
        self.send_response(status)
        for name, value in [("Content-Type", kind), ("Content-Length", len(text)), *headers]:
            self.send_header(name, value)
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
