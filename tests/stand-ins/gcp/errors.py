"""Errors in the form that Google gives them."""

STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ALREADY_EXISTS",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


class Refusal(Exception):
    def __init__(self, status, message, reason="invalid"):
        self.status, self.message, self.reason = status, message, reason

    def body(self):
        details = [{"message": self.message, "domain": "global", "reason": self.reason}]
        error = {"code": self.status, "message": self.message, "errors": details}
        return {"error": {**error, "status": STATUSES.get(self.status, "UNKNOWN")}}


class NotYet(Exception):
    """An operation's work cannot be done yet, so the operation stays open."""


class Misuse(Refusal):
    """A request that no correct client sends. Tests fail on one, even if its sender recovers."""

    def __init__(self, message):
        super().__init__(400, message)


def require(condition, message):
    if not condition:
        raise Misuse(message)


def find(table, name):
    if name not in table:
        raise Refusal(404, f"The resource '{name}' was not found", "notFound")
    return table[name]
