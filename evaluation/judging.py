"""Scoring stored answers with a judge model. It needs only the workspace, so it can run later and elsewhere."""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..core.console import Progress, require_consent
from ..core.errors import GproError, RowError
from ..core.hashing import content_key
from ..core.locks import claim
from ..prompts.templates import builtin_template, render
from ..remote.chat import substitutes
from ..remote.client import work_through
from ..remote.endpoints import Endpoint, openai_endpoint, server_endpoint
from ..remote.prices import read_catalogue, steady_parameters
from ..remote.recognition import ParsedReply, Replay, ServedName, is_providers_name, recognise
from ..remote.spending import Budget, JunkGuard, MeteredClient, cost_text, needs_consent
from ..store.database import Store
from ..store.runs import now, variant_name
from ..store.spool import Row

log = logging.getLogger(__name__)

_CONCURRENCY, _TRIES, _REPLY_TOKENS = 8, 3, 1024
_MARK = re.compile(r"\W*(?:(?:mark|score)\W*)?(?<![-.])(1(?:\.0+)?|0(?:\.\d+)?|\.\d+)(?![\d/]|\.\d)", re.IGNORECASE)
_PENDING = """
SELECT DISTINCT case_key, question, answer, response FROM scores
WHERE case_key IS NOT NULL AND list_contains($evaluations, evaluation_id)
    AND case_key NOT IN (SELECT case_key FROM judgements WHERE judge = $judge)
ORDER BY case_key
"""
_REPLIES = "SELECT DISTINCT reply FROM judgements WHERE judge = ?"
_REPLAYS = """
SELECT DISTINCT ON (case_key) case_key, question, answer, response, j.reply
FROM scores JOIN judgements j USING (case_key) WHERE j.judge = ? ORDER BY case_key LIMIT 24
"""
# Scores are those of the judge that was used last.
_USE = """
UPDATE judgements SET judged_at = $now
WHERE judge = $judge AND case_key IN (SELECT case_key FROM marks WHERE list_contains($evaluations, evaluation_id))
"""


@dataclass(frozen=True)
class Judge:
    """Without `servers`, a model of OpenAI's."""

    name: str
    servers: Sequence[str] = ()
    yes: bool = False


def case_key(question: str, answer: str, response: str) -> str:
    return content_key(builtin_template("judge"), question, answer, response)


def read_mark(reply: str) -> float | None:
    found = _MARK.match(reply.rpartition("</think>")[2].strip())
    return round(float(found[1]), 1) if found else None


def judge_answers(store: Store, evaluation_ids: Sequence[str], judge: Judge) -> None:
    served = _ServedJudge(store, judge)
    name = served.recognised_name()
    chosen = {"evaluations": list(evaluation_ids), "judge": name}
    with claim(store.layout.root / f"judge-{content_key(name)}.lock", f"Judging by {name}"):
        store.rows(_USE, chosen | {"now": now()})
        if cases := store.rows(_PENDING, chosen):
            served.confirm(cases)
            with store.draining(), Progress("Judging", len(cases), unit="answers") as progress:
                unreadable = _mark_cases(store, served, name, cases, progress)
            if unreadable:
                log.warning("%s gave no readable mark for %d answers, which count as 0.", served.model, unreadable)


class _ServedJudge:
    """A judge at its endpoint, with its price."""

    def __init__(self, store: Store, judge: Judge) -> None:
        self._store, self._template = store, builtin_template("judge")
        self.endpoint = server_endpoint(judge.servers) if judge.servers else openai_endpoint()
        catalogue = read_catalogue(store.layout.teachers_file)
        self.model = catalogue.model_for(judge.name, self.endpoint)
        self._price = catalogue.price_of(self.model)
        self._needs_consent = needs_consent(self.endpoint, self._price, judge.yes)

    def recognised_name(self) -> str:
        """The name that this judge's marks are stored under. Another model under the same name gets another."""
        is_providers = is_providers_name(self.endpoint, self._price)
        key, names = f"judge {self.model}", (self.model,)
        subject = ServedName(key, names, self._replays, self.connect, self._needs_consent, is_providers)
        return variant_name(self.model, recognise(self._store, subject, self.endpoint))

    def confirm(self, cases: Sequence[Row]) -> None:
        if self.endpoint.is_openai and not self.endpoint.key:
            raise GproError("The answers are stored. To judge them, set OPENAI_API_KEY or give --judge-server URL.")
        if self._needs_consent:
            tokens = sum(len(self._prompt(case).encode()) for case in cases) / 4
            cost = cost_text(self._price.dollars(tokens, 8 * len(cases)) if self._price else None)
            require_consent(f"Send {len(cases):,} answers to {self.model} at {self.endpoint.hosts}, {cost}?")

    def connect(self, endpoint: Endpoint) -> MeteredClient:
        return MeteredClient(endpoint, _CONCURRENCY, self._store, Budget(self._store, self.model, None), self._price)

    async def ask(self, case: Row, client: MeteredClient) -> ParsedReply:
        prompt, settings = self._prompt(case), steady_parameters(self.endpoint, self._price)
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self.model, "messages": messages, "max_completion_tokens": _REPLY_TOKENS, **settings}
        optional = substitutes(settings, _REPLY_TOKENS)
        reply, charges = await client.complete_and_charge(body, optional, len(prompt.encode()))
        if charges:
            self._store.write(charges=charges)
        return ParsedReply(text := reply.choices[0].message.content or "", read_mark(text))

    def _prompt(self, case: Row) -> str:
        record = {"question": case["question"], "reference": case["answer"], "response": case["response"]}
        return render(self._template, record=json.dumps(record, ensure_ascii=False))

    def _replays(self, variant: int) -> list[Replay[MeteredClient]] | None:
        rows = self._store.rows(_REPLAYS, [variant_name(self.model, variant)])
        return [
            Replay(ParsedReply(row["reply"], read_mark(row["reply"])), partial(self.ask, row)) for row in rows
        ] or None


def _mark_cases(store: Store, judge: _ServedJudge, name: str, cases: Sequence[Row], progress: Progress) -> int:
    """Store a mark for each case. Returns how many got 0 because no reply could be read."""
    client, unreadable = judge.connect(judge.endpoint), list[Row]()
    guard = JunkGuard[Row](any(read_mark(row["reply"]) is not None for row in store.rows(_REPLIES, [name])))

    def keep(rows: Sequence[Row]) -> None:
        unreadable.extend(row for row in rows if read_mark(row["reply"]) is None)
        store.write(judgements=rows)
        progress.advance(len(rows))

    async def mark(case: Row) -> None:
        for _ in range(_TRIES):
            try:
                said = (await judge.ask(case, client)).text
            except RowError as error:
                raise GproError(f"The judge failed on an answer. Run the command again to go on ({error})") from error
            if (score := read_mark(said)) is not None:
                break
        row = {"case_key": case["case_key"], "judge": name, "score": score or 0.0, "reply": said, "judged_at": now()}
        if score is None:
            guard.hold(row, _no_marks(judge.model, said), paid_replies=_TRIES)
        else:
            guard.note_good()
            keep([row, *guard.release()])
        guard.check()

    try:
        work_through(client, cases, mark)
    finally:
        if rows := guard.release():
            keep(rows)
    guard.check(finished=True)
    return len(unreadable)


def _no_marks(model: str, example: str) -> GproError:
    return GproError(
        f"The replies of {model} hold no mark, so those answers stay unjudged. "
        f"Check --judge, then run again (it said {example[:80]!r})"
    )
