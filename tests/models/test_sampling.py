import torch
import transformers

from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.backbone.attention import attend, attend_head_by_head
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.backbone.step_memory import StepMemory
from gpro_data.models.decoding.sampler import Sampler, draw, likeliest
from gpro_data.models.generation import Request, Row, Sampling
from support.tiny_models import tiny_qwen

ASK = AskSettings(prompt="", max_new_tokens=20, image_fit=ImageFit(max_pixels=3136, multiple=28))


def test_tokens_are_drawn_from_their_distribution():
    torch.manual_seed(0)
    expected = torch.randn(48).index_fill(0, torch.tensor([0, 15, 16, 47]), -1e9).softmax(-1)
    drawn = draw(expected.expand(40_000, -1), torch.rand(40_000, 2, dtype=torch.float64))
    shares = drawn.bincount(minlength=48) / 40_000
    torch.testing.assert_close(shares, expected, atol=0.006, rtol=0)
    assert shares[expected == 0].sum() == 0


def test_the_first_of_equally_likely_tokens_is_the_greedy_one():
    logits = torch.randint(40, (200, 384), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(likeliest(logits), logits.argmax(-1))


def test_each_rows_distribution_is_the_one_that_its_own_settings_define():
    """By transformers' processors, and by OpenAI's formula for the two penalties that transformers lacks."""
    settings = [
        Sampling(1),
        Sampling(0.7, top_k=5),
        Sampling(1, top_p=0.6),
        Sampling(1.3, min_p=0.2),
        Sampling(1, repetition_penalty=1.8),
        Sampling(1, presence_penalty=1.5, frequency_penalty=-0.5),
        Sampling(0.8, 20, 0.9, 0.05, presence_penalty=0.3, frequency_penalty=0.4, repetition_penalty=1.2),
    ]
    (context,) = PromptReader(Backbone(*tiny_qwen()), cache_bytes=0).read([Message("Why?")], ASK)
    memory = StepMemory(torch.device("cpu"), len(settings), stable=False)
    memory.seat(len(settings))
    sampler, written = Sampler(272, memory, steps=1), [7, 9, 7]
    sampler.arrange([Row(Request(context, 0, 9, each)) for each in settings])
    logits = 2 * torch.randn(1, 272, generator=torch.Generator().manual_seed(0))
    for token in [*written, -1]:
        _, ours = sampler.choose(logits.repeat(len(settings), 1), torch.tensor([0]), torch.full([len(settings)], token))

    counts, seen = torch.tensor(written).bincount(minlength=272), torch.tensor([context.prompt.ids + written])
    for each, distribution in zip(settings, ours, strict=True):
        scores = transformers.RepetitionPenaltyLogitsProcessor(float(each.repetition_penalty))(seen, logits.clone())
        scores = (scores - counts * each.frequency_penalty - (counts > 0) * each.presence_penalty) / each.temperature
        scores = transformers.TopKLogitsWarper(each.top_k or 272)(seen, scores)
        scores = transformers.TopPLogitsWarper(each.top_p)(seen, scores)
        scores = transformers.MinPLogitsWarper(each.min_p)(seen, scores)
        torch.testing.assert_close(distribution, scores[0].softmax(-1))
        assert (distribution > 0).sum() == scores.isfinite().sum()


def test_the_attention_kernels_agree():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 4, 3, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=0.3)
    torch.testing.assert_close(attend(queries, keys, values, None, 0.3), expected)
    mask = torch.zeros(3, 3).masked_fill(torch.ones(3, 3).triu(1).bool(), -torch.inf)
    narrow = attend(*(each.bfloat16() for each in (queries, keys, values, mask)), 0.3)
    torch.testing.assert_close(narrow.float(), attend(queries, keys, values, mask, 0.3), atol=0.03, rtol=0)
    torch.testing.assert_close(attend_head_by_head(None, queries, keys, values, None, 0.3)[0].transpose(1, 2), expected)
