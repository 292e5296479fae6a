"""Content keys. Stored work is found again by these, so their values must never change."""

import hashlib
import json


def content_key(*parts: object) -> str:
    """96 bits, in hex, that identify JSON-like values."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def derive_seed(*parts: object) -> int:
    """A 60-bit seed that depends on these values and on nothing else."""
    return int(content_key(*parts)[:15], 16)
