"""The Batch API's files: requests packed within its limits, and results read back in any order."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from pydantic import BaseModel

from ..core.errors import RowError
from ..core.settings import ImageFit
from ..inference.chat import ChatReply
from ..inference.prices import BATCH_DISCOUNT
from ..inference.transport import ErrorReply
from .failures import Failure, Label
from .teacher import Teacher

CHAT_PATH: Final = "/v1/chat/completions"
MAX_REQUESTS = 50_000
MAX_BYTES = 190_000_000  # The limit is 200 MB.


@dataclass
class BatchFile:
    sample_ids: list[str] = field(default_factory=list)
    content: bytearray = field(default_factory=bytearray)
    input_tokens: int = 0
    worst_case: float = 0.0


@dataclass(frozen=True)
class _Line:
    sample_id: str
    content: bytes
    input_tokens: int
    worst_case: float


class Packer:
    """Cuts failures, in their order, into files."""

    def __init__(self, teacher: Teacher, fit: ImageFit, failures: Iterator[Failure]) -> None:
        self.unreadable: RowError | None = None
        self.too_large: list[tuple[str, Label]] = []
        self._lines = self._encode(teacher, fit, failures)
        self._next = next(self._lines, None)

    @property
    def is_done(self) -> bool:
        return self._next is None

    @property
    def next_tokens(self) -> int:
        return self._next.input_tokens if self._next else 0

    def pack(self, max_tokens: float, affordable: Callable[[float], bool], max_requests: int | None) -> BatchFile:
        """As many requests as every limit allows, which may be none."""
        file = BatchFile()
        while (
            (line := self._next) is not None
            and len(file.sample_ids) < (max_requests or MAX_REQUESTS)
            and len(file.content) + len(line.content) <= MAX_BYTES
            and file.input_tokens + line.input_tokens <= max_tokens
            and affordable(file.worst_case + line.worst_case)
        ):
            file.sample_ids.append(line.sample_id)
            file.content += line.content
            file.input_tokens += line.input_tokens
            file.worst_case += line.worst_case
            self._next = next(self._lines, None)
        return file

    def next_is_affordable(self, affordable: Callable[[float], bool]) -> bool:
        return self._next is None or affordable(self._next.worst_case)

    def _encode(self, teacher: Teacher, fit: ImageFit, failures: Iterator[Failure]) -> Iterator[_Line]:
        for failure in failures:
            sample_id = failure.question.sample_id
            try:
                body, size = teacher.request(failure, fit), teacher.size(failure, fit)
            except RowError as error:
                self.unreadable = error
                continue
            request = {"custom_id": sample_id, "method": "POST", "url": CHAT_PATH, "body": body}
            if len(content := json.dumps(request).encode() + b"\n") > MAX_BYTES:
                self.too_large.append((sample_id, Label(problem="rejected request", evidence="too large for a batch")))
            else:
                worst_case = BATCH_DISCOUNT * teacher.rates.worst_case(size.most, teacher.reply_tokens)
                yield _Line(sample_id, content, size.likely, worst_case)


class _Response(BaseModel):
    status_code: int
    body: Any = None


class _Result(BaseModel):
    custom_id: str
    response: _Response | None = None
    error: Any = None


@dataclass
class BatchResults:
    """A row that expired or met a server error has no entry in `labels`, and so is pending again."""

    labels: dict[str, Label] = field(default_factory=dict)
    dollars: float | None = 0.0  # None if any reply did not say what it used.
    out_of_money: bool = False

    def read(
        self, content: bytes, teacher: Teacher, failures: Mapping[str, Failure], redact: Callable[[str], str]
    ) -> None:
        for line in filter(bytes.strip, content.splitlines()):
            try:
                result = _Result.model_validate(json.loads(line))
            except ValueError:  # It names no row, but may have been billed.
                self.dollars = None
                continue
            response = result.response or _Response(status_code=0)
            if response.status_code == 200:
                self._add_reply(result.custom_id, response.body, teacher, failures)
                continue
            error = ErrorReply(response.status_code, json.dumps(response.body or result.error).encode(), {})
            if error.is_out_of_money:
                self.out_of_money = True
            elif error.status in (400, 413, 422) or error.is_too_large:
                self.labels[result.custom_id] = Label(problem="rejected request", evidence=redact(str(error))[:300])

    def _add_reply(self, sample_id: str, body: object, teacher: Teacher, failures: Mapping[str, Failure]) -> None:
        try:
            reply = ChatReply.model_validate(body)
        except ValueError:
            self.labels[sample_id], charged = Label(problem="invalid reply", evidence="It is no chat completion."), None
        else:
            self.labels[sample_id] = teacher.label_from_reply(reply, failures.get(sample_id))
            charged = teacher.rates.charged(reply.usage)
        self.dollars = None if charged is None or self.dollars is None else self.dollars + BATCH_DISCOUNT * charged
