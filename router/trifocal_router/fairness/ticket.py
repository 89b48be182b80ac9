"""Whose turn a request takes."""

import secrets
from dataclasses import dataclass, field


def new_caller() -> int:
    """Return a caller that no other request has."""
    return secrets.randbits(64)


def named_caller(name: str) -> int:
    """Return the caller of all requests that go by this name."""
    return hash(name) % 2**64


@dataclass(frozen=True)
class Ticket:
    """The server is shared between callers. A priority only orders one caller's requests among themselves."""

    caller: int = field(default_factory=new_caller)
    priority: int = 0  # as in vLLM, the lower comes first
