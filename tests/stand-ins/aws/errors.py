"""AWS's refusals, in each of its encodings."""

import json
from xml.sax.saxutils import escape


class Refusal(Exception):
    def __init__(self, status, code, message):
        super().__init__(f"{code}: {message}")
        self.status, self.code, self.message = status, code, message

    def encode(self, protocol):
        if protocol == "json":
            return json.dumps({"__type": self.code, "message": self.message}).encode()
        error = f"<Error><Code>{self.code}</Code><Message>{escape(self.message)}</Message></Error>"
        if protocol == "ec2":
            return f"<Response><Errors>{error}</Errors><RequestID>1</RequestID></Response>".encode()
        return f"<ErrorResponse>{error}<RequestId>1</RequestId></ErrorResponse>".encode()


def throttled(service):
    if service == "ec2":
        return Refusal(503, "RequestLimitExceeded", "Request limit exceeded.")
    return Refusal(400, "Throttling", "Rate exceeded")
