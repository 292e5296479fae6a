"""The grader's identity, stored beside each verdict."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def grader_version() -> str:
    """A short hash of this package's source: when it changes, stored responses are regraded."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.glob("*.py")):
        # Read as text so that a checkout with CRLF line ends has the same version.
        digest.update(f"{path.name}\0{path.read_text(encoding='utf-8')}\0".encode())
    return digest.hexdigest()[:12]
