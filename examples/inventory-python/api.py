"""What the plugin knows of the service. It needs no sandbox, so it is tested natively."""

from urllib.parse import quote, urlencode

KINDS = {
    400: "INVALID_CONFIG",
    401: "DENIED",
    403: "DENIED",
    404: "NOT_FOUND",
    409: "NO_CAPACITY",
    429: "THROTTLED",
}


def url(base: str, lease_id: str = "", **query: str) -> str:
    path = f"{base}/leases/{quote(lease_id, safe='')}" if lease_id else f"{base}/leases"
    return f"{path}?{urlencode(query)}" if query else path


def error_kind(status: int) -> str | None:
    """The name of a case of the WIT's `error-kind`, or none for success."""
    if 200 <= status < 300:
        return None
    return KINDS.get(status, "TRANSIENT" if status >= 500 else "OTHER")
