"""Port 8443 takes only clients with a certificate of `ca.pem`, and passes their posts to a URL."""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import Request, urlopen


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        login = {"authorization": "Bearer token-of-ann"}
        try:
            reply = urlopen(Request(sys.argv[1] + self.path, body, login))
        except HTTPError as error:
            reply = error
        data = reply.read()
        self.send_response(reply.status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="ca.pem")
context.load_cert_chain("api.pem")
context.verify_mode = ssl.CERT_REQUIRED
server = ThreadingHTTPServer(("", 8443), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
