"""Paying for requests: keeping the workspace under its cap, and stopping when the replies are of no use.

Money is written down at its worst case before a request leaves, and corrected when the bill is known. So
requests in flight, open batches and requests cut off by a crash all count.
"""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..core.errors import GproError
from ..store.database import Store
from ..store.runs import now
from ..store.spool import Row
from .chat import ChatReply, Json, Usage
from .client import ChatClient, Stopping
from .endpoints import Endpoint
from .prices import Price, dollars_text
from .transport import ConnectionLost, ErrorReply, NotConnected, WebPage

T = TypeVar("T")

# So many useless outcomes in a row are no longer the rows' fault.
JUNK_LIMIT = 20
# Rejections are free, so a model that has worked before is allowed more of them.
_FREE_JUNK_LIMIT = 100


@dataclass(frozen=True)
class Reservation:
    dollars: float
    charge_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class BudgetReached(GproError):
    def __init__(self, budget: "Budget") -> None:
        super().__init__(
            f"Stopped at {dollars_text(budget.committed)} for this workspace, as one more request could pass "
            f"--max-cost {budget.cap:g}. The labels so far are a fair sample; raise --max-cost for more."
        )


def needs_consent(endpoint: Endpoint, price: Price | None, yes: bool) -> bool:
    """The user is asked before money is spent or data leaves the machine."""
    return not yes and (price is not None or not endpoint.is_on_this_machine)


def cost_text(dollars: float | None) -> str:
    return "at an unknown price" if dollars is None else f"for about {dollars_text(dollars)}"


def total_spending(store: Store) -> float:
    return float(store.rows("SELECT coalesce(sum(dollars), 0) AS dollars FROM charges")[0]["dollars"])


class Budget:
    """Its methods return rows of `charges`, for the caller to write together with what they pay for."""

    def __init__(self, store: Store, model: str, cap: float | None) -> None:
        self._model, self.cap = model, math.inf if cap is None else cap
        self.committed = total_spending(store)
        self.settled_now = 0.0

    def has_room(self, dollars: float) -> bool:
        return self.committed + dollars <= self.cap

    def reserve(self, reservation: Reservation) -> Row:
        self.committed += reservation.dollars
        return self._row(reservation, reservation.dollars, settled=False)

    def settle(self, reservation: Reservation, dollars: float | None) -> Row:
        """With no bill to go by, the worst case stands."""
        charged = reservation.dollars if dollars is None else dollars
        self.committed += charged - reservation.dollars
        self.settled_now += charged
        return self._row(reservation, charged, settled=dollars is not None)

    def _row(self, reservation: Reservation, dollars: float, settled: bool) -> Row:
        charge_id = reservation.charge_id
        return {
            "charge_id": charge_id,
            "model": self._model,
            "dollars": dollars,
            "settled": settled,
            "charged_at": now(),
        }


class MeteredClient(ChatClient):
    """Reserves the worst-case cost of each request before it is sent. With no `price`, nothing is counted."""

    def __init__(self, endpoint: Endpoint, concurrency: int, store: Store, budget: Budget, price: Price | None) -> None:
        super().__init__(endpoint, concurrency)
        self._store, self._budget, self._price = store, budget, price
        self._in_flight = 0
        self._longest_output = 0  # A server that leaves reasoning out of the token cap can bill for more than it.

    async def complete_and_charge(
        self, body: Json, optional: Mapping[str, Json], most_tokens: int
    ) -> tuple[ChatReply, list[Row]]:
        """The reply and its rows of `charges`, for the caller to store together with what they paid for.

        `most_tokens` is the most input that the request could be billed for.
        """
        if (price := self._price) is None:
            return await self.complete(body, optional), []

        def worst_case() -> float:
            return price.worst_case(most_tokens, max(body["max_completion_tokens"], self._longest_output))

        reservations: list[Reservation] = []
        reply = await self.complete(body, optional, lambda: self._reserved(worst_case, reservations))
        self._longest_output = max(self._longest_output, (reply.usage or Usage()).completion_tokens or 0)
        return reply, [self._budget.settle(reservations[-1], price.charged(reply.usage))]

    @asynccontextmanager
    async def _reserved(self, worst_case: Callable[[], float], reservations: list[Reservation]) -> AsyncIterator[None]:
        """For one try. If its connection breaks it may still be billed, so the reservation stands."""
        budget, store = self._budget, self._store
        while not budget.has_room(worst_case()):
            if not self._in_flight:
                raise BudgetReached(budget)
            await asyncio.sleep(0.02)
        if self.stopping:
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


class JunkGuard(Generic[T]):
    """Holds useless outcomes back until a good one shows that their rows were at fault.

    What it never releases is never stored, so those rows are asked again once the model is fixed.
    """

    def __init__(self, has_worked: bool) -> None:
        self.has_worked = has_worked
        self.error: GproError | None = None  # Set while the held outcomes cannot be blamed on their rows.
        self._held: list[T] = []
        self._streak = self._paid = 0

    @property
    def _is_over_limit(self) -> bool:
        return self._paid >= JUNK_LIMIT or self._streak >= (_FREE_JUNK_LIMIT if self.has_worked else JUNK_LIMIT)

    def check(self, *, finished: bool = False) -> None:
        """Stop the job after too many useless outcomes in a row, or at its end if there has never been a good one."""
        if self.error and (finished or self._is_over_limit):
            raise self.error

    def hold(self, outcome: T, complaint: GproError, paid_replies: int) -> None:
        self._held.append(outcome)
        self._streak, self._paid = self._streak + 1, self._paid + paid_replies
        if self._is_over_limit or not self.has_worked:
            self.error = complaint

    def note_good(self) -> None:
        self.has_worked, self.error, self._streak, self._paid = True, None, 0, 0

    def release(self) -> list[T]:
        """The outcomes to store. Call it after a good one, and when the work ends."""
        if self.error is not None:
            return []
        released, self._held = self._held, []
        return released
