"""Sending requests that cost money, for teachers and judges alike."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from ..store.database import Store
from ..store.spool import Row
from .budget import Budget, BudgetReached, Reservation
from .chat import ChatReply, Json, Usage
from .client import ChatClient, Stopping
from .prices import Price
from .transport import ConnectionLost, ErrorReply, NotConnected, WebPage


class MeteredClient:
    """Reserves each sending's worst case before it leaves. With no `price`, nothing is counted."""

    def __init__(self, client: ChatClient, store: Store, budget: Budget, price: Price | None) -> None:
        self._client, self._store, self._budget, self._price = client, store, budget, price
        self._in_flight = 0
        self._longest_output = 0  # A server that leaves reasoning out of the token cap can bill for more than it.

    async def complete(self, body: Json, optional: Mapping[str, Json], most_tokens: int) -> tuple[ChatReply, list[Row]]:
        """The reply and its rows of `charges`, for the caller to store together with what they paid for.

        `most_tokens` is the most input that the request could be billed for.
        """
        if (price := self._price) is None:
            return await self._client.complete(body, optional), []

        def worst_case() -> float:
            return price.worst_case(most_tokens, max(body["max_completion_tokens"], self._longest_output))

        reservations: list[Reservation] = []
        reply = await self._client.complete(body, optional, lambda: self._reserved(worst_case, reservations))
        self._longest_output = max(self._longest_output, (reply.usage or Usage()).completion_tokens or 0)
        return reply, [self._budget.settle(reservations[-1], price.charged(reply.usage))]

    @asynccontextmanager
    async def _reserved(self, worst_case: Callable[[], float], reservations: list[Reservation]) -> AsyncIterator[None]:
        """For one sending. If its connection breaks it may still be billed, so the reservation stands."""
        budget, store = self._budget, self._store
        while not budget.has_room(worst_case()):
            if not self._in_flight:
                raise BudgetReached(budget)
            await asyncio.sleep(0.02)
        if self._client.stopping:
            raise Stopping
        reservations.append(reservation := Reservation(worst_case()))
        store.write(charges=[budget.reserve(reservation)])
        self._in_flight += 1
        try:
            yield
        except (ErrorReply, NotConnected, ConnectionLost) as error:
            is_free = isinstance(error, ErrorReply | NotConnected | WebPage)
            store.write(charges=[budget.settle(reservation, 0 if is_free else None)])
            raise
        finally:
            self._in_flight -= 1
