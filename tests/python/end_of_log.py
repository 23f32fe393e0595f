"""The Kubernetes autostop script keeps the same end of a log as reading all of it would."""

import contextlib
import io
import json
import random

from autostop import end_of_log

random.seed(1)
for length in [0, 1, 20, *range(40_000, 40_020)]:
    log = "".join(random.choices('a\n"\\u\x1b\u00e9\U0001f600', k=length))
    room = random.choice([0, 7, 1000, 1_000_000])
    whole = log.encode()
    expected = whole[max(len(whole) - room, 0) :].decode(errors="ignore").encode()
    for is_ascii in (True, False):
        reply = json.dumps({"logs": log}, ensure_ascii=is_ascii).encode()
        assert end_of_log(io.BytesIO(reply), room) == (expected, len(whole) - len(expected))

for reply in (b"", b'{"error": 1}', b'{"logs": "cut \\u00'):
    with contextlib.suppress(ValueError):
        raise AssertionError(end_of_log(io.BytesIO(reply), 10))
