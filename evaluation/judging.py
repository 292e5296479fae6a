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
from ..remote.endpoints import Endpoint, openai_endpoint, server_endpoint
from ..remote.prices import dollars_text, read_catalogue, steady_parameters
from ..remote.spending import Budget, JunkGuard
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
_WITNESSES = """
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
    from ..remote.client import ChatClient, work_through
    from ..remote.recognition import Said, Subject, Witness, is_providers_name, recognise
    from ..remote.spending import MeteredClient

    endpoint = server_endpoint(judge.servers) if judge.servers else openai_endpoint()
    catalogue, template = read_catalogue(store.layout.teachers_file), builtin_template("judge")
    model = catalogue.model_for(judge.name, endpoint)
    price = catalogue.price_of(model)
    settings = steady_parameters(endpoint, price)
    optional = substitutes(settings, _REPLY_TOKENS)

    def prompt_for(case: Row) -> str:
        record = {"question": case["question"], "reference": case["answer"], "response": case["response"]}
        return render(template, record=json.dumps(record, ensure_ascii=False))

    def connect(place: Endpoint) -> ChatClient:
        client = ChatClient(place, _CONCURRENCY)
        metered[client] = MeteredClient(client, store, Budget(store, model, None), price)
        return client

    async def ask(case: Row, client: ChatClient) -> Said:
        prompt = prompt_for(case)
        body = {
            "model": model,
            "messages": [{"role": "user", "content": prompt}],
            "max_completion_tokens": _REPLY_TOKENS,
        }
        reply, charges = await metered[client].complete(body | settings, optional, len(prompt.encode()))
        if charges:
            store.write(charges=charges)
        return Said(text := reply.choices[0].message.content or "", read_mark(text))

    def witnesses(variant: int) -> list[Witness[ChatClient]] | None:
        rows = store.rows(_WITNESSES, [variant_name(model, variant)])
        return [Witness(Said(row["reply"], read_mark(row["reply"])), partial(ask, row)) for row in rows] or None

    async def mark(case: Row) -> None:
        score, said = None, ""
        for _ in range(_TRIES):
            try:
                said = (await ask(case, client)).text
            except RowError as error:
                raise GproError(f"The judge failed on an answer. Run the command again to go on ({error})") from error
            if (score := read_mark(said)) is not None:
                break
        row = {"case_key": case["case_key"], "judge": name, "score": score or 0.0, "reply": said, "judged_at": now()}
        if score is None:
            guard.hold(row, _no_marks(model, said), paid_replies=_TRIES)
        else:
            guard.note_good()
            keep([row, *guard.release()])
        if guard.must_stop and guard.verdict:
            raise guard.verdict

    def keep(rows: Sequence[Row]) -> None:
        unreadable.extend(row for row in rows if read_mark(row["reply"]) is None)
        store.write(judgements=rows)
        progress.advance(len(rows))

    metered: dict[ChatClient, MeteredClient] = {}
    needs_consent = not judge.yes and (price is not None or not endpoint.is_on_this_machine)
    subject = Subject(f"judge {model}", (model,), witnesses, connect, needs_consent, is_providers_name(endpoint, price))
    name = variant_name(model, recognise(store, subject, endpoint))
    chosen = {"evaluations": list(evaluation_ids), "judge": name}
    with claim(store.layout.root / f"judge-{content_key(name)}.lock", f"Judging by {name}"):
        store.rows(_USE, chosen | {"now": now()})
        if not (cases := store.rows(_PENDING, chosen)):
            return
        if endpoint.is_openai and not endpoint.key:
            raise GproError("The answers are stored. To judge them, set OPENAI_API_KEY or give --judge-server URL.")
        if needs_consent:
            tokens = sum(len(prompt_for(case).encode()) for case in cases) / 4
            cost = (
                f"for about {dollars_text(price.dollars(tokens, 8 * len(cases)))}"
                if price
                else "at a price not known here"
            )
            require_consent(f"Send {len(cases):,} answers to {model} at {endpoint.hosts}, {cost}?")
        client, unreadable = connect(endpoint), list[Row]()
        guard = JunkGuard[Row](any(read_mark(row["reply"]) is not None for row in store.rows(_REPLIES, [name])))
        with store.draining(), Progress("Judging", len(cases), unit="answers") as progress:
            try:
                work_through(client, cases, mark)
            finally:
                if rows := guard.release():
                    keep(rows)
    if guard.verdict:
        raise guard.verdict
    if unreadable:
        log.warning("%s gave no readable mark for %d answers, which count as 0.", model, len(unreadable))


def _no_marks(model: str, example: str) -> GproError:
    return GproError(
        f"The replies of {model} hold no mark, so those answers stay unjudged. "
        f"Check --judge, then run again (it said {example[:80]!r})"
    )
