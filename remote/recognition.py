"""Which of the models that were ever served under one name is at an address now.

They are numbered from 0, as variants of that name, and each has its own stored work. A server is trusted only
while its address and its entry in /models are the same as last time. Otherwise some stored requests are replayed,
and it must answer them as the variant did.
"""

import asyncio
import json
import logging
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any, Generic, NamedTuple, TypeVar

import httpx2

from ..core.console import require_consent
from ..core.errors import GproError, RowError
from ..core.hashing import content_key
from ..core.locks import claim
from ..store.database import Store
from ..store.runs import now
from ..store.spool import Row
from .client import ChatClient, work_through
from .endpoints import Endpoint, host_of, require_key
from .prices import Price
from .transport import ConnectionLost, ErrorReply, NotConnected, Transport

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 10.0

C = TypeVar("C", bound=ChatClient)

_OPENING = 120  # Characters.


@dataclass(frozen=True)
class ModelCard:
    """`digest` is of the model's whole entry in /models. `weights` is where the server says that it loaded them from.

    A provider's entry stays the same. vLLM's and SGLang's hold the time of the request, and so never do.
    """

    digest: str | None = None
    weights: str | None = None


async def read_card(endpoint: Endpoint, url: str, names: Collection[str]) -> ModelCard | None:
    """None if the server is not up."""
    transport = Transport(url, endpoint, _TIMEOUT_SECONDS)
    try:
        listed = (await _get(transport, f"{url}/models")).get("data")
        entries = [entry for entry in listed if isinstance(entry, dict)] if isinstance(listed, list) else []
        # Some servers of one model answer to any name.
        named = [entry for entry in entries if entry.get("id") in list(names)] or entries * (len(entries) == 1)
        if not named:
            return ModelCard()
        weights = named[0].get("root")
        if named[0].get("owned_by") == "sglang" and not named[0].get("parent"):  # Its root only repeats the name.
            weights = (await _get(transport, f"{url.removesuffix('/v1')}/get_model_info")).get("model_path")
        return ModelCard(content_key(named[0]), weights if isinstance(weights, str) else None)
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


class ParsedReply(NamedTuple):
    """A reply, and the answer, cause or mark that is read from it."""

    text: str
    conclusion: object


@dataclass(frozen=True)
class Replay(Generic[C]):
    """A stored reply, and how to ask for it again."""

    said: ParsedReply
    ask: Callable[[C], Awaitable[ParsedReply]]


class _Aspect(NamedTuple):
    of: Callable[[ParsedReply], object]
    noise: Callable[[int], float]  # How often it is allowed to differ by rounding, in a reply of a given length.


_ASPECTS = (
    _Aspect(lambda said: said.text[:_OPENING], lambda length: 0.03 + 0.15 * min(1, length / _OPENING)),
    _Aspect(lambda said: said.conclusion, lambda length: 0.03 + 0.25 * min(1, length / 1000)),
)


def answers_alike(connect: Callable[[], C], replays: Sequence[Replay[C]], *, in_doubt: bool) -> bool:
    """A third of the replays settles a clear case. `in_doubt` asks all, and allows almost no change."""
    first: dict[int, ParsedReply] = {}
    second: dict[int, ParsedReply] = {}
    stored = {place: replay.said for place, replay in enumerate(replays)}
    for count in [len(replays)] if in_doubt else [max(8, len(replays) // 3), len(replays)]:
        _ask(connect, replays[:count], first)
        noises = [sum(aspect.noise(len(stored[place].text)) for place in first) for aspect in _ASPECTS]
        changes = _differences(stored, first)
        if all(changed <= noise / (3 if in_doubt else 1) for changed, noise in zip(changes, noises, strict=True)):
            return True
        if in_doubt:
            return False
        _ask(connect, replays[:count], second)
        for changed, unsteady, noise in zip(changes, _differences(first, second), noises, strict=True):
            excess = changed - unsteady
            if excess == len(first) or excess > noise + 3 * math.sqrt(noise + unsteady):
                return False
    return True


def _differences(these: dict[int, ParsedReply], those: dict[int, ParsedReply]) -> list[int]:
    both = these.keys() & those.keys()
    return [sum(aspect.of(these[place]) != aspect.of(those[place]) for place in both) for aspect in _ASPECTS]


def _ask(connect: Callable[[], C], replays: Sequence[Replay[C]], replies: dict[int, ParsedReply]) -> None:
    """Fill in the `replies` that are missing."""
    client, errors = connect(), []

    async def ask(place: int) -> None:
        try:
            replies[place] = await replays[place].ask(client)
        except RowError as error:
            errors.append(error)

    work_through(client, [place for place in range(len(replays)) if place not in replies], ask)
    if len(errors) > len(replies):
        raise GproError(
            "Cannot tell if this is the model that gave the stored replies, as it now fails the same requests. "
            f"Check the server, then run again ({errors[0]})"
        )


@dataclass(frozen=True)
class ServedName(Generic[C]):
    """A model name in one role. `replays` gives a variant's stored replies, or None if it has no stored work."""

    key: str
    names: Sequence[str]
    replays: Callable[[int], Sequence[Replay[C]] | None]
    connect: Callable[[Endpoint], C]
    needs_consent: bool = False
    is_providers: bool = False  # One of OpenAI's own names, which always means one model.


def is_providers_name(endpoint: Endpoint, price: Price | None) -> bool:
    """OPENAI_BASE_URL can also lead to a server of the user's own, whose models have no price."""
    return endpoint.is_openai and (price is not None or endpoint.hosts == "api.openai.com")


def last_met(store: Store, key: str, endpoint: Endpoint) -> int:
    """The best guess that can be made without a request."""
    return next((row["variant"] for row in _sightings(store, key, endpoint)), 0)


def recognise(store: Store, subject: ServedName[C], endpoint: Endpoint) -> int:
    """The variant that these servers hold: a new one, if it is none of those with stored work."""
    name = subject.names[0]
    with claim(store.layout.root / f"served-{content_key(subject.key)}.lock", f"Checking {name}", wait=True):
        sightings = _sightings(store, subject.key, endpoint)
        if subject.is_providers and not sightings:
            return 0
        recogniser = _Recogniser(replace(subject, replays=cache(subject.replays)), endpoint, sightings)
        variant = recogniser.variant()
        about = {"subject": subject.key, "variant": variant, "seen_at": now()}
        store.write(
            sightings=[
                about | {"url": url, "card": card.digest, "weights": card.weights}
                for url, card in recogniser.cards.items()
            ]
        )
    return variant


def _sightings(store: Store, key: str, endpoint: Endpoint) -> list[Row]:
    """The likeliest first."""
    query = "FROM sightings WHERE subject = ? ORDER BY list_contains(?, url) DESC, seen_at DESC"
    return store.rows(query, [key, list(endpoint.urls)])


class _Recogniser(Generic[C]):
    def __init__(self, subject: ServedName[C], endpoint: Endpoint, sightings: list[Row]) -> None:
        self._subject, self._endpoint, self._sightings = subject, endpoint, sightings
        self._here = [row for row in sightings if row["url"] in endpoint.urls]
        self._may_ask = not subject.needs_consent
        # Work from before sightings were kept is the first variant's.
        unsighted = [0] * (subject.replays(0) is not None)
        self._known = list(dict.fromkeys([*(row["variant"] for row in sightings), *unsighted]))

        async def read_cards() -> list[ModelCard | None]:
            return await asyncio.gather(*(read_card(endpoint, url, subject.names) for url in endpoint.urls))

        with ThreadPoolExecutor(1) as pool:  # A notebook already runs a loop on this thread.
            cards = pool.submit(asyncio.run, read_cards()).result()
        self.cards = {url: card for url, card in zip(endpoint.urls, cards, strict=True) if card is not None}

    def variant(self) -> int:
        name, replays = self._subject.names[0], self._subject.replays
        if not self.cards:
            return self._while_down()
        found = {url: self._with_work_at(url, card) for url, card in self.cards.items()}
        if len(variants := set(found.values())) > 1:
            first, other = (host_of(url) for url in list({each: url for url, each in found.items()}.values())[:2])
            raise GproError(f"{first} and {other} serve different models as {name}. Leave one of them out.")
        if (variant := variants.pop()) is not None:
            return variant
        for row in self._here:
            if (card := self.cards.get(row["url"])) is None:
                continue
            # A variant with nothing to be checked by is taken on the server's word, or if it has no work at all.
            is_unused = replays(row["variant"]) is None and row["weights"] == card.weights
            if row["card"] == card.digest or is_unused:
                return int(row["variant"])
        if any(map(replays, self._known)):
            hosts = self._endpoint.hosts
            log.warning("%s at %s is not the model that had this name before, so its work starts anew.", name, hosts)
        return max(self._known, default=-1) + 1

    def _while_down(self) -> int:
        """Stored work can still be read, under the address that it was done at."""
        replays, hosts = self._subject.replays, self._endpoint.hosts
        for row in self._here:
            if replays(row["variant"]):
                log.info("%s is not up. Going on with the model that it served last.", hosts)
                return int(row["variant"])
        if self._known:
            raise GproError(f"No answer from {hosts}. Check that it is up, then run again.")
        return 0

    def _with_work_at(self, url: str, card: ModelCard) -> int | None:
        replays = self._subject.replays
        for row in self._here:
            if (row["url"], row["card"]) == (url, card.digest) and replays(row["variant"]):
                return int(row["variant"])
        return next((variant for variant in self._known if self._answers_as(variant, url, card)), None)

    def _answers_as(self, variant: int, url: str, card: ModelCard) -> bool:
        places = {row["weights"] for row in self._sightings if row["variant"] == variant} - {None}
        moved = bool(places and card.weights and card.weights not in places)
        # Two checkpoints of one training can answer almost alike, so only a folder that kept its name is tested.
        if moved and PurePosixPath(card.weights or "").name not in {PurePosixPath(place).name for place in places}:
            log.info("%s serves %s, where the stored work is of %s.", host_of(url), card.weights, min(places))
            return False
        if not (replays := self._subject.replays(variant)):
            return False
        name, endpoint = self._subject.names[0], replace(self._endpoint, urls=(url,))
        if not self._may_ask:
            require_consent(
                f"Send up to {2 * len(replays)} earlier requests to {name} at {endpoint.hosts} again, to see if it "
                "is the same model?"
            )
            self._may_ask = True
        require_key(endpoint)
        log.info("Checking that %s at %s is the model that gave the stored replies.", name, endpoint.hosts)
        return answers_alike(partial(self._subject.connect, endpoint), replays, in_doubt=moved)
