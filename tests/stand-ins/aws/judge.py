"""moto, which keeps the account and answers every request that the proxy lets through."""

import functools
import http.client
import logging
from urllib.parse import urlencode

import botocore.session
from moto.core import DEFAULT_ACCOUNT_ID as ACCOUNT
from moto.ec2.models import ec2_backends
from moto.server import ThreadedMotoServer


class Moto:
    def __init__(self, host, port):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.host, self.port = host, port
        ThreadedMotoServer(host, port, verbose=False).start()
        self.client = functools.cache(self.client)

    def client(self, service, region):
        return botocore.session.get_session().create_client(
            service,
            region,
            endpoint_url=f"http://{self.host}:{self.port}",
            aws_access_key_id="administrator",
            aws_secret_access_key="administrator",
        )

    def ec2(self, region):
        return ec2_backends[ACCOUNT][region]

    def instances(self, region):
        return [one for group in self.ec2(region).reservations.values() for one in group.instances]

    def send(self, method, path, headers, body):
        """Returns the status, the type and the body of the reply."""
        if isinstance(body, dict):
            body = urlencode(body)
        headers = {
            name: value for name, value in headers.items() if name.lower() != "content-length"
        }
        connection = http.client.HTTPConnection(self.host, self.port)
        try:
            connection.request(method, path, body.encode(), headers)
            reply = connection.getresponse()
            return reply.status, reply.getheader("Content-Type", "text/xml"), reply.read()
        finally:
            connection.close()
