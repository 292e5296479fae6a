"""Rows joining and leaving the running batch, and the memory that they take."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch

from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.backbone import paged_attention
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.decoding.batch import Batch
from gpro_data.models.decoding.schedule import CudaGraph, StepSchedule
from gpro_data.models.generation import Decoder, Request, RowLimit, Sampling, complete
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.models.policy import Policy
from support.datasets import noise_image, picture
from support.recording import recorded
from support.tiny_models import tiny_qwen

ASK = AskSettings(prompt="", max_new_tokens=40, image_fit=ImageFit(max_pixels=12 * 28 * 28, multiple=28))
SMALL_PAGES = StepSchedule(check_every=1, page_tokens=4)
SETTINGS = [
    Sampling(),
    Sampling(1),
    Sampling(0.7),
    Sampling(1, top_k=9, top_p=0.9),
    Sampling(frequency_penalty=2, repetition_penalty=1.3),
]


@pytest.fixture(scope="module")
def policy():
    backbone = Backbone(*tiny_qwen())
    backbone.stop_tokens |= set(range(0, 256, 16))
    gpr = GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count).model_copy(update={"window": 4}))
    for weight in gpr.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return Policy(PromptReader(backbone, cache_bytes=0), gpr)


@pytest.fixture(scope="module")
def requests(policy):
    """Prompts with no, one and two images. The last has more rollouts than one copy of it serves."""
    pictures = [picture(noise_image(n, (56 + 28 * n, 84))) for n in range(2)]
    contexts = policy.reader.read([Message("Why? " * (1 + n), tuple(pictures[: n % 3])) for n in range(6)], ASK)
    rng, rows = random.Random(0), [0, 1, 1, 1, 2, 3, 3, 4, *[5] * 10, 1, 0]
    return [Request(contexts[row], seed, rng.randint(1, 24), rng.choice(SETTINGS)) for seed, row in enumerate(rows)]


@pytest.fixture(scope="module")
def alone(policy, requests):
    completions = dict(complete(Decoder(policy, rows=1), requests))
    assert len({len(each.tokens) for each in completions.values()}) > 8
    assert {each.truncated for each in completions.values()} == {True, False}
    return completions


def assert_same(ours, theirs):
    assert ours.keys() == theirs.keys()
    for number, each in ours.items():
        assert (each.tokens, each.truncated) == (theirs[number].tokens, theirs[number].truncated)
        torch.testing.assert_close(vars(each.trace), vars(theirs[number].trace), atol=5e-4, rtol=0)


@pytest.fixture
def runs(monkeypatch):
    """The rows of each run of steps, and the bytes of the cache after it."""
    seen, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda self, rows: (run(self, rows), seen.append((len(rows), self.cache.nbytes))))
    return seen


@pytest.mark.parametrize(
    ("rows", "schedule"),
    [
        (3, SMALL_PAGES),
        (20, SMALL_PAGES),
        (7, StepSchedule(check_every=3, page_tokens=8)),
        (12, StepSchedule(check_every=2, page_tokens=4, replayed=lambda step: step)),
    ],
)
def test_a_row_equals_itself_alone_whoever_joins_and_leaves(policy, requests, alone, rows, schedule):
    assert_same(dict(complete(Decoder(policy, rows, schedule=schedule), requests)), alone)


def test_one_recording_serves_while_rows_join_and_leave(policy, requests, runs):
    requests = [Request(each.context, each.seed, each.max_new_tokens, SETTINGS[3]) for each in requests[8:18]]
    expected, recordings = dict(complete(Decoder(policy, rows=1), requests)), []
    runs.clear()
    schedule = StepSchedule(2, 32, lambda step: recordings.append(len(runs)) or recorded(step))
    assert_same(dict(complete(Decoder(policy, 2, schedule=schedule), requests)), expected)
    assert len(recordings) <= 2 and len(runs) > 15


def test_every_slot_is_live_while_rows_wait(policy, requests):
    decoder = Decoder(policy, rows=4)
    rows = [decoder.submit(request) for request in requests]
    while decoder.busy:
        decoder.advance()
    assert decoder.live_slots == decoder.contested_slots > sum(len(row.tokens) for row in rows) / 2


def test_memory_follows_real_lengths_and_rollouts_share_their_prompt(policy, requests, runs):
    context, token_bytes = requests[8].context, policy.backbone.cache_shape.bytes_per_token
    decoder = Decoder(policy, rows=8, schedule=SMALL_PAGES)
    for seed in range(8):
        decoder.submit(Request(context, seed, 4000, Sampling(1)))
    decoder.advance()
    assert context.length * token_bytes < runs[0][1] < 3 * context.length * token_bytes


def test_rows_make_way_when_the_cache_is_full_and_end_the_same(policy, requests, alone, runs, monkeypatch):
    monkeypatch.setattr("gpro_data.models.generation.GROWTH_TOKENS", 1)
    room = (2 * requests[8].context.length + 200) * policy.backbone.cache_shape.bytes_per_token
    decoder = Decoder(policy, 20, room, SMALL_PAGES)
    assert_same(dict(complete(decoder, requests)), alone)
    assert 1 < max(rows for rows, _ in runs) < 20
    assert sum(rows for rows, _ in runs) > sum(len(each.tokens) for each in alone.values()), "none was decoded again"


def test_a_cancelled_row_leaves_at_once(policy, requests, alone, runs):
    decoder, longest = Decoder(policy, rows=2), max(alone, key=lambda number: len(alone[number].tokens))
    gone, kept, unstarted = (decoder.submit(requests[longest]) for _ in range(3))
    decoder.advance()
    decoder.cancel(gone)
    decoder.cancel(unstarted)
    while decoder.busy:
        decoder.advance()
    assert kept.tokens == alone[longest].tokens
    assert [rows for rows, _ in runs] == [2] + [1] * (len(kept.tokens) - 1)


def test_a_row_that_runs_out_of_memory_fails_alone_and_the_batch_recovers(policy, requests, alone, monkeypatch):
    decoder, collect, sizes = Decoder(policy, rows=8), Batch._collect, []
    culprit = next(number for number in alone if len(alone[number].tokens) > 3)
    rows = [decoder.submit(request) for request in requests]

    def cramped(batch, steps):
        if rows[culprit] in batch._rows and rows[culprit].decoded == 2:
            raise torch.OutOfMemoryError
        sizes.append(len(batch._rows) if rows[culprit].out_of_memory else 0)
        collect(batch, steps)

    monkeypatch.setattr(Batch, "_collect", cramped)
    while decoder.busy:
        decoder.advance()
    assert [row for row in rows if row.out_of_memory] == [rows[culprit]] and max(sizes) == 8
    others = [number for number in alone if number != culprit]
    assert_same({n: rows[n].completion() for n in others}, {n: alone[n] for n in others})


def test_a_batch_that_was_too_large_climbs_back_and_ever_more_seldom_too_far():
    limit, failures = RowLimit(256), []
    for finished in range(100_000):
        limit.grow(1)
        if limit.rows > 200:
            limit.shrink(limit.rows)
            failures.append(finished)
        assert limit.rows >= 100
    assert len(failures) <= 10
    limit = RowLimit(115)
    limit.shrink(115)
    limit.grow(116)
    assert limit.rows == 115


def test_the_cache_is_freed_with_its_decoder(policy, requests):
    gc.disable()
    try:
        decoder = Decoder(policy, 2, schedule=StepSchedule(1, 4, lambda step: step))
        decoder.submit(requests[0])
        decoder.advance()
        held = [weakref.ref(each) for each in (*decoder._batch.cache._prompts.values(), decoder._batch.memory)]
        del decoder
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_a_failed_recording_falls_back_to_eager_steps(policy, requests, alone, monkeypatch, caplog):
    refusing = mock.Mock(side_effect=RuntimeError("operation not permitted when stream is capturing"))
    for name in ("current_stream", "current_device", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", refusing)
    monkeypatch.setattr("gpro_data.models.decoding.schedule.cuda_stream", mock.Mock())
    monkeypatch.setattr(CudaGraph, "has_failed", False)
    assert_same(dict(complete(Decoder(policy, 12, schedule=StepSchedule(8, 8, CudaGraph)), requests)), alone)
    assert refusing.call_count == caplog.text.count("without CUDA graphs") == 1


def test_memory_that_runs_out_in_a_recording_does_not_end_the_use_of_graphs(monkeypatch):
    @contextlib.contextmanager
    def failing_to_end(*given, **options):
        try:
            yield
        finally:
            raise RuntimeError("capturing stream has unjoined work")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(torch.cuda, "graph", failing_to_end)
    monkeypatch.setattr(CudaGraph, "has_failed", False)
    with pytest.raises(torch.OutOfMemoryError):
        CudaGraph(mock.Mock(side_effect=torch.OutOfMemoryError))._record(None)
    assert not CudaGraph.has_failed


def test_the_calls_of_the_gpus_kernel_decode_the_same(policy, requests, alone, monkeypatch):
    """The CPU's fused kernel stands in for it, with the shapes and strides that torch declares for the GPU's."""
    declared = torch.ops.aten._scaled_dot_product_efficient_attention.default

    def stand_in(queries, keys, values, mask, with_log_sums, scale):
        assert mask.shape == (*queries.shape[:3], keys.shape[2]) and mask.stride(-1) == 1
        shapes = declared(*(each.to("meta") for each in (queries, keys, values, mask)), with_log_sums, scale=scale)
        attended, log_sums = (torch.empty_like(each, device="cpu") for each in shapes[:2])
        attended[:], log_sums[..., : queries.shape[2]] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=mask, scale=scale
        )
        return attended, log_sums

    monkeypatch.setattr(torch.ops.aten._scaled_dot_product_efficient_attention, "default", stand_in)
    monkeypatch.setattr(paged_attention, "_Products", paged_attention._FusedKernel)
    assert_same(dict(complete(Decoder(policy, 12, schedule=StepSchedule(2, 16)), requests)), alone)
