"""What names a cluster to the binary."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raylift._errors import InvalidConfigError, UsageError

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_DEPTH = 100
# YAML refuses these, or reads them as line breaks.
_UNPRINTABLE = "[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"


@dataclass(frozen=True)
class Source:
    operand: str
    name: str | None = None
    # A dict may hold credentials, so it goes to the binary's input and into no named file.
    text: bytes | None = field(default=None, repr=False)
    no_config_cache: bool = False
    # Where the config's relative paths start, also after a change of directory.
    directory: str = field(default_factory=os.getcwd)
    # For the binary, and so for nodes on this computer.
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @classmethod
    def of(cls, config: Config, name: str | None = None, no_config_cache: bool = False) -> Source:
        if isinstance(config, Mapping):
            return cls("/dev/stdin", name, to_yaml(config).encode(), no_config_cache)
        if not isinstance(config, str | os.PathLike):
            raise UsageError(f"a cluster is a path, a name or a dict, not {type(config).__name__}")
        path = os.path.expanduser(config)
        if path.startswith("-") and not os.path.isfile(path):
            raise UsageError(f"`{path}` is neither a file nor a cluster's name")
        return cls(
            os.path.abspath(path) if os.path.isfile(path) else path, name, None, no_config_cache
        )

    def label(self) -> str:
        if self.text:
            return "{...}"
        # A URL's user and query may hold a secret.
        return repr(re.sub(r"^(https?://)(?:[^/]*@)?([^?#]*).*", r"\1\2", self.operand))

    def words(self) -> list[str]:
        return [self.operand, *flags(cluster_name=self.name, no_config_cache=self.no_config_cache)]


def flags(**options: object) -> list[str]:
    """Keyword arguments as the binary spells them. None and False are left out."""
    words = []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            try:
                words.append(f"{flag}={json.dumps(dict(value))}")
            except (TypeError, ValueError) as error:
                raise UsageError(f"`{name}`: {error}") from None
        elif value is not None and value is not False:
            words.append(flag if value is True else f"{flag}={value}")
    return words


def to_yaml(value: object, path: tuple[str, ...] = ()) -> str:
    """JSON, apart from the places where YAML 1.1 would read that as something else."""

    def refuse(why: str) -> InvalidConfigError:
        return InvalidConfigError(f"`{'.'.join(path[:8])}` in the config {why}")

    if len(path) > _MAX_DEPTH:
        raise refuse(f"is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        pairs = [(str(key), item) for key, item in value.items()]
        # With `?`, a key may be of any length.
        entries = (f"? {to_yaml(key, path)}: {to_yaml(item, (*path, key))}" for key, item in pairs)
        return "{" + ",\n".join(entries) + "}"
    if isinstance(value, list | tuple):
        items = (to_yaml(item, (*path, str(index))) for index, item in enumerate(value))
        return "[" + ",\n".join(items) + "]"
    if isinstance(value, str | os.PathLike):
        text = json.dumps(os.fspath(value), ensure_ascii=False)
        if re.search("[\ud800-\udfff]", text):
            raise refuse("is not valid Unicode")
        return re.sub(_UNPRINTABLE, lambda found: f"\\u{ord(found[0]):04x}", text)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise refuse("is not a finite number")
        text = json.dumps(value)
        return text if "." in text else text.replace("e", ".0e")
    if value is None or isinstance(value, int):
        return json.dumps(value)
    raise refuse(f"is of type {type(value).__name__}, which YAML cannot hold")
