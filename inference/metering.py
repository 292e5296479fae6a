"""Sending requests that cost money, for teachers and judges alike."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from ..store.database import Store
from ..store.spool import Row
from .budget import Budget, BudgetReached, Reservation
from .chat import ChatReply, Json
from .client import ChatClient, Stopping
from .prices import Price
from .transport import ConnectionLost, ErrorReply, NotConnected


class MeteredClient:
    """Reserves each sending's worst case before it leaves. With no `price`, nothing is counted."""

    def __init__(self, client: ChatClient, store: Store, budget: Budget, price: Price | None) -> None:
        self._client, self._store, self._budget, self._price = client, store, budget, price
        self._in_flight = 0

    async def complete(self, body: Json, optional: Mapping[str, Json], most_tokens: int) -> tuple[ChatReply, list[Row]]:
        """The reply and its rows of `charges`, for the caller to store together with what they paid for.

        `most_tokens` is the most input that the request could be billed for.
        """
        if self._price is None:
            return await self._client.complete(body, optional), []
        worst_case = self._price.worst_case(most_tokens, body["max_completion_tokens"])
        reservations: list[Reservation] = []
        reply = await self._client.complete(body, optional, lambda: self._reserved(worst_case, reservations))
        return reply, [self._budget.settle(reservations[-1], self._price.charged(reply.usage))]

    @asynccontextmanager
    async def _reserved(self, worst_case: float, reservations: list[Reservation]) -> AsyncIterator[None]:
        """For one sending. If its connection breaks it may still be billed, so the reservation stands."""
        budget, store = self._budget, self._store
        while not budget.has_room(worst_case):
            if not self._in_flight:
                raise BudgetReached(budget)
            await asyncio.sleep(0.02)
        if self._client.stopping:
            raise Stopping
        reservations.append(reservation := Reservation(worst_case))
        store.write(charges=[budget.reserve(reservation)])
        self._in_flight += 1
        try:
            yield
        except (ErrorReply, NotConnected, ConnectionLost) as error:
            store.write(charges=[budget.settle(reservation, None if isinstance(error, ConnectionLost) else 0)])
            raise
        finally:
            self._in_flight -= 1
