"""What a server says about the model that it serves under a name."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import httpx2

from ..core.hashing import content_key
from .endpoints import Endpoint
from .transport import ConnectionLost, ErrorReply, NotConnected, Transport

_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True)
class Card:
    """`digest` is of the model's whole entry in /models. `weights` is where the server says that it loaded them from.

    A provider's entry stays the same. vLLM's and SGLang's hold the time of the request, and so never do.
    """

    digest: str | None = None
    weights: str | None = None


async def read_card(endpoint: Endpoint, url: str, names: Collection[str]) -> Card | None:
    """None if the server is not up."""
    transport = Transport(url, endpoint, _TIMEOUT_SECONDS)
    try:
        listed = (await _get(transport, f"{url}/models")).get("data")
        entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
        # Some servers of one model answer to any name.
        named = [entry for entry in entries if entry.get("id") in list(names)] or entries * (len(entries) == 1)
        if not named:
            return Card()
        weights = named[0].get("root")
        if named[0].get("owned_by") == "sglang" and not named[0].get("parent"):  # Its root only repeats the name.
            weights = (await _get(transport, f"{url.removesuffix('/v1')}/get_model_info")).get("model_path")
        return Card(content_key(named[0]), weights if isinstance(weights, str) else None)
    except NotConnected:
        return None
    finally:
        await transport.close()


async def _get(transport: Transport, url: str) -> dict[str, Any]:
    """Empty where the server has no such page: it need only know how to chat."""
    try:
        reply = await transport.sdk(
            lambda api: api.get(url, cast_to=httpx2.Response, options={"follow_redirects": False})
        )
        content = json.loads(reply.content)
    except (ErrorReply, ConnectionLost, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
