"""OpenAI's chat and Batch APIs on loopback: it refuses what the real ones refuse, keeps a bill, and fails on cue."""

import email
import json
import random
import re
import threading
import zlib
from collections import Counter
from urllib.parse import parse_qsl, urlsplit

from gpro_data.attribution.planted import planted_failures

from .chat_server import Request, Response, completion, failure, judgement

KEY = "sk-test-0123456789"
MODEL = "gpt-6.1-terra"
USAGE = (1000, 200)
PLANTED = {case.response: str(cause) for cause, case in planted_failures(100)}
DOLLARS_EACH = 0.002  # USAGE at MODEL's price.
WEB_PAGE = Response(b"<!DOCTYPE html><title>Sign in</title>", headers={"Content-Type": "text/html"})
FILTERED = Response(
    {
        "choices": [{"index": 0, "finish_reason": "content_filter: PROHIBITED_CONTENT"}],
        "usage": {"prompt_tokens": USAGE[0], "completion_tokens": 0, "total_tokens": sum(USAGE)},
    }
)
TOO_LARGE = failure(429, "Request too large for this model on tokens per min (TPM).", "rate_limit_exceeded", "tokens")
ROW_FAULTS = (
    failure(400, "Invalid image.", type="invalid_request_error"),
    completion(None, refusal="I cannot help with that.", usage=USAGE),
    completion('{"visual_facts": [', finish_reason="length", usage=USAGE),
    completion(None, finish_reason="content_filter", usage=USAGE),
    completion("Not JSON.", usage=USAGE),
    FILTERED,
    TOO_LARGE,
)


def record_of(request):
    """The failure that a teacher is shown."""
    return json.loads(request.text[request.text.index("\n{\n") :].partition("\n}")[0] + "}")


def schema_problem(schema):
    if isinstance(schema, list):
        return next(filter(None, map(schema_problem, schema)), None)
    if not isinstance(schema, dict):
        return None
    if schema.keys() & {"allOf", "not", "if", "default"} or ("$ref" in schema and len(schema) > 1):
        return f"unsupported keyword in {sorted(schema)}"
    if schema.get("type") == "object" and (
        schema.get("additionalProperties") is not False or schema["required"] != list(schema["properties"])
    ):
        return "every property must be required, and no other allowed"
    return schema_problem(list(schema.values()))


def contract_problem(request):
    body = request.body
    allowed = {"model", "messages", "max_completion_tokens", "response_format", "store", "reasoning_effort"}
    allowed |= {"prompt_cache_options", *(["temperature"] if body.get("reasoning_effort") == "none" else [])}
    parts = [part for part in body["messages"][-1]["content"] if part["type"] == "image_url"]
    schema = body["response_format"]["json_schema"]
    checks = {
        f"parameters {body.keys() - allowed}": body.keys() <= allowed,
        "store must be false": body.get("store") is False,
        "an image without detail": all(part["image_url"].get("detail") for part in parts),
        "an image of another format": all(image.format in ("PNG", "JPEG") for image in request.images),
        "a schema that is not strict": schema["strict"] and re.fullmatch(r"[\w-]{1,64}", schema["name"]),
    }
    return next((name for name, holds in checks.items() if not holds), None) or schema_problem(schema["schema"])


class FakeOpenAI:
    """Give it to ChatServer. `trouble` and `endings` are consumed in turn; None means all goes well.

    An item of `trouble` is a Response, or "drop" to bill a request and lose its reply. An item of `endings` is
    "expired", "partial", "failed", "cancelled", "refused" (at creation), "lost" (created, but unanswered), "over the
    limit" (other jobs fill the queue) or "deleted" (its results are gone). While `reply` is set, every row gets that.
    """

    def __init__(self, *, faulty_one_in=0, trouble=(), endings=(), queue_requests=10**9, max_file_bytes=200 * 10**6):
        self.faulty_one_in, self.trouble, self.endings = faulty_one_in, iter(trouble), iter(endings)
        self.queue_requests, self.max_file_bytes = queue_requests, max_file_bytes
        self.polls_needed, self.reply, self.queue_message = 2, None, "The queue is full."
        self.billed, self.dollars, self.violations = Counter(), 0.0, []
        self.junk = self.deleted = 0  # Billed replies that were `reply`, and that were deleted with their batch.
        self.files, self.batches, self._work = {}, [], {}
        self._lock = threading.RLock()

    def __call__(self, request):
        if request.headers.get("authorization") != f"Bearer {KEY}":
            return failure(
                401, f"Incorrect API key provided: {request.headers.get('authorization')}", "invalid_api_key"
            )
        url = urlsplit(request.path)
        with self._lock:
            match request.method, url.path.split("/")[2:]:
                case "POST", ["chat", "completions"]:
                    if isinstance(trouble := next(self.trouble, None), Response):
                        return trouble
                    reply = self._answer(request, 1)
                    return None if trouble == "drop" else reply
                case "POST", ["files"]:
                    return self._upload(request)
                case "GET", ["files", file_id, "content"] if file_id in self.files:
                    return Response(self.files[file_id], headers={"Content-Type": "application/octet-stream"})
                case "DELETE", ["files", file_id]:
                    return Response({"id": file_id, "object": "file", "deleted": bool(self.files.pop(file_id, None))})
                case "POST", ["batches"]:
                    return self._create(request.body)
                case "GET", ["batches"]:
                    return self._list(dict(parse_qsl(url.query)).get("after"))
                case "GET", ["batches", batch_id]:
                    known = [batch for batch in self.batches if batch["id"] == batch_id]
                    return self._poll(known[0]) if known else failure(404)
        return failure(404)

    def _answer(self, request, rate):
        if request.body["model"] != MODEL:
            return failure(404, "The model does not exist.", "model_not_found")
        if problem := contract_problem(request):
            self.violations.append(problem)
            return failure(400, problem)
        record = record_of(request)
        question, planted = record["question"], PLANTED.get(record["student_response"])
        number = zlib.crc32(question.encode())
        if self.reply:
            reply, self.junk = self.reply, self.junk + 1
        elif self.faulty_one_in and number % self.faulty_one_in == 0:
            reply = ROW_FAULTS[number // self.faulty_one_in % len(ROW_FAULTS)]
        else:
            reply = completion(judgement(planted or self.cause_of(question)), model=f"{MODEL}-2026-11-03", usage=USAGE)
        if reply.status == 200:
            self.billed[question] += 1
            self.dollars += rate * DOLLARS_EACH
        return reply

    @staticmethod
    def cause_of(question):
        return ("perception", "reasoning")[zlib.adler32(question.encode()) % 2]

    def _store(self, content):
        self.files[file_id := f"file-{random.getrandbits(64)}"] = content
        return file_id

    def _upload(self, request):
        form = email.message_from_bytes(
            f"Content-Type: {request.headers['content-type']}\n\n".encode() + request.content
        )
        fields = {
            p.get_param("name", header="content-disposition"): p.get_payload(decode=True) for p in form.get_payload()
        }
        if fields["purpose"] != b"batch" or len(fields["file"]) > self.max_file_bytes:
            self.violations.append("a file too large, or not for a batch")
            return failure(400)
        return Response({"id": self._store(fields["file"]), "object": "file"})

    def _create(self, body):
        lines = list(map(json.loads, self.files[body["input_file_id"]].splitlines()))
        if (
            len({line["custom_id"] for line in lines}) < len(lines)
            or len(lines) > 50_000
            or body["completion_window"] != "24h"
            or any((line["method"], line["url"]) != ("POST", body["endpoint"]) for line in lines)
        ):
            self.violations.append("a malformed batch")
        if any(batch["metadata"] == body["metadata"] for batch in self.batches):
            self.violations.append("a batch submitted twice")
        queued = sum(len(work["lines"]) for work in self._work.values() if work["ending"] != "over the limit")
        ending = "over the limit" if queued + len(lines) > self.queue_requests else next(self.endings, None)
        if ending == "refused":
            return failure(429, type="insufficient_quota")
        batch = body | {"id": f"batch_{len(self.batches)}", "object": "batch", "status": "validating", "created_at": 0}
        self.batches.append(batch)
        self._work[batch["id"]] = {"lines": lines, "ending": ending, "polls": 0}
        return None if ending == "lost" else Response(batch)

    def _list(self, after):
        newest_first = self.batches[::-1]
        start = next((place + 1 for place, batch in enumerate(newest_first) if batch["id"] == after), 0)
        return Response(
            {"object": "list", "data": newest_first[start : start + 3], "has_more": start + 3 < len(self.batches)}
        )

    def _poll(self, batch):
        if work := self._work.get(batch["id"]):
            work["polls"] += 1
            batch["status"] = "in_progress"
            if work["polls"] >= self.polls_needed:
                self._finish(batch, **self._work.pop(batch["id"]))
        return Response(batch)

    def _finish(self, batch, lines, ending, polls):
        if ending in ("failed", "over the limit"):
            code = "invalid_request" if ending == "failed" else "token_limit_exceeded"
            error = {"code": code, "message": code if ending == "failed" else self.queue_message}
            batch |= {"status": "failed", "errors": {"object": "list", "data": [error]}}
            return
        outputs, errors = [], []
        for place, line in enumerate(random.Random(0).sample(lines, len(lines))):
            result = {"custom_id": line["custom_id"], "response": None, "error": None}
            if place % 2 and ending in ("expired", "cancelled"):
                errors.append(result | {"error": {"code": f"batch_{ending}", "message": ending}})
                continue
            request = Request("POST", line["url"], {}, json.dumps(line["body"]).encode())
            reply = failure(500) if place % 2 and ending == "partial" else self._answer(request, 0.5)
            result["response"] = {"status_code": reply.status, "body": reply.body}
            (outputs if reply.status == 200 else errors).append(result)
        batch["status"] = ending if ending in ("expired", "cancelled") else "completed"
        for name, results in (("output_file_id", outputs), ("error_file_id", errors)):
            batch[name] = self._store("".join(json.dumps(r) + "\n" for r in results).encode()) if results else None
        batch["usage"] = {"input_tokens": USAGE[0] * len(outputs), "output_tokens": USAGE[1] * len(outputs)}
        if ending == "deleted":
            self.deleted += len(outputs)
            for name in ("output_file_id", "error_file_id"):
                self.files.pop(batch[name], None)
