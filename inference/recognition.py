"""Which of the models that were ever served under one name is at an address now.

They are numbered from 0, as variants of that name, and each has its own stored work. A server is taken at its word
only while its address and its card are those of the last visit. Otherwise it must answer as the variant did.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Generic

from ..core.claims import claim
from ..core.consent import require_consent
from ..core.errors import GproError
from ..core.hashing import content_key
from ..store.database import Store
from ..store.runs import now
from ..store.spool import Row
from .endpoints import Endpoint, host_of, require_key
from .model_cards import Card, read_card
from .prices import Price
from .witnesses import C, Witness, answers_alike

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subject(Generic[C]):
    """A name in one use. `witnesses` gives a variant's stored replies, or None if it has no stored work at all."""

    key: str
    names: Sequence[str]
    witnesses: Callable[[int], Sequence[Witness[C]] | None]
    connect: Callable[[Endpoint], C]
    needs_consent: bool = False
    is_providers: bool = False  # One of OpenAI's own names, which always means one model.


def is_providers_name(endpoint: Endpoint, price: Price | None) -> bool:
    """OPENAI_BASE_URL can also lead to a server of the user's own, whose models have no price."""
    return endpoint.is_openai and (price is not None or endpoint.hosts == "api.openai.com")


def last_met(store: Store, key: str, endpoint: Endpoint) -> int:
    """The best guess that can be made without a request."""
    return next((row["variant"] for row in _sightings(store, key, endpoint)), 0)


def recognise(store: Store, subject: Subject[C], endpoint: Endpoint) -> int:
    """The variant that these servers hold: a new one, if it is none of those with stored work."""
    name = subject.names[0]
    with claim(store.layout.root / f"served-{content_key(subject.key)}.lock", f"Checking {name}", wait=True):
        sightings = _sightings(store, subject.key, endpoint)
        if subject.is_providers and not sightings:
            return 0
        visit = _Visit(replace(subject, witnesses=cache(subject.witnesses)), endpoint, sightings)
        variant = visit.variant()
        about = {"subject": subject.key, "variant": variant, "seen_at": now()}
        store.write(
            sightings=[
                about | {"url": url, "card": card.digest, "weights": card.weights} for url, card in visit.cards.items()
            ]
        )
    return variant


def _sightings(store: Store, key: str, endpoint: Endpoint) -> list[Row]:
    """The likeliest first."""
    query = "FROM sightings WHERE subject = ? ORDER BY list_contains(?, url) DESC, seen_at DESC"
    return store.rows(query, [key, list(endpoint.urls)])


class _Visit(Generic[C]):
    def __init__(self, subject: Subject[C], endpoint: Endpoint, sightings: list[Row]) -> None:
        self._subject, self._endpoint, self._sightings = subject, endpoint, sightings
        self._here = [row for row in sightings if row["url"] in endpoint.urls]
        self._may_ask = not subject.needs_consent
        # Work from before sightings were kept is the first variant's.
        unsighted = [0] * (subject.witnesses(0) is not None)
        self._known = list(dict.fromkeys([*(row["variant"] for row in sightings), *unsighted]))

        async def read_cards() -> list[Card | None]:
            return await asyncio.gather(*(read_card(endpoint, url, subject.names) for url in endpoint.urls))

        with ThreadPoolExecutor(1) as pool:  # A notebook already runs a loop on this thread.
            cards = pool.submit(asyncio.run, read_cards()).result()
        self.cards = {url: card for url, card in zip(endpoint.urls, cards, strict=True) if card is not None}

    def variant(self) -> int:
        name, witnesses = self._subject.names[0], self._subject.witnesses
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
            is_unused = witnesses(row["variant"]) is None and row["weights"] == card.weights
            if row["card"] == card.digest or is_unused:
                return int(row["variant"])
        if any(map(witnesses, self._known)):
            hosts = self._endpoint.hosts
            log.warning("%s at %s is not the model that had this name before, so its work starts anew.", name, hosts)
        return max(self._known, default=-1) + 1

    def _while_down(self) -> int:
        """Stored work can still be read, under the address that it was done at."""
        witnesses, hosts = self._subject.witnesses, self._endpoint.hosts
        for row in self._here:
            if witnesses(row["variant"]):
                log.info("%s is not up. Going on with the model that it served last.", hosts)
                return int(row["variant"])
        if self._known:
            raise GproError(f"No answer from {hosts}. Check that it is up, then run again.")
        return 0

    def _with_work_at(self, url: str, card: Card) -> int | None:
        witnesses = self._subject.witnesses
        for row in self._here:
            if (row["url"], row["card"]) == (url, card.digest) and witnesses(row["variant"]):
                return int(row["variant"])
        return next((variant for variant in self._known if self._answers_as(variant, url, card)), None)

    def _answers_as(self, variant: int, url: str, card: Card) -> bool:
        places = {row["weights"] for row in self._sightings if row["variant"] == variant} - {None}
        moved = bool(places and card.weights and card.weights not in places)
        # Two checkpoints of one training can answer almost alike, so only a folder that kept its name gets a hearing.
        if moved and PurePosixPath(card.weights or "").name not in {PurePosixPath(place).name for place in places}:
            log.info("%s serves %s, where the stored work is of %s.", host_of(url), card.weights, min(places))
            return False
        if not (witnesses := self._subject.witnesses(variant)):
            return False
        name, endpoint = self._subject.names[0], replace(self._endpoint, urls=(url,))
        if not self._may_ask:
            require_consent(
                f"Send up to {2 * len(witnesses)} earlier requests to {name} at {endpoint.hosts} again, to see if it "
                "is the same model?"
            )
            self._may_ask = True
        require_key(endpoint)
        log.info("Checking that %s at %s is the model that gave the stored replies.", name, endpoint.hosts)
        return answers_alike(partial(self._subject.connect, endpoint), witnesses, in_doubt=moved)
