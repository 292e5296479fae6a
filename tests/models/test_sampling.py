import torch

from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.backbone.attention import attend, attend_head_by_head
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.generation import _sample, decode
from gpro_data.models.policy import Policy
from support.tiny_models import tiny_qwen

ASK = AskSettings(prompt="", max_new_tokens=20, image_fit=ImageFit(max_pixels=3136, multiple=28))


def test_tokens_are_drawn_from_the_tempered_distribution():
    torch.manual_seed(0)
    logits = torch.randn(48).index_fill(0, torch.tensor([0, 15, 16, 47]), -1e9)
    drawn = _sample(logits.expand(40_000, -1), 0.7, torch.rand(40_000, 2, dtype=torch.float64))
    shares, expected = drawn.bincount(minlength=48) / 40_000, (logits / 0.7).softmax(-1)
    torch.testing.assert_close(shares, expected, atol=0.006, rtol=0)
    assert shares[expected == 0].sum() == 0


def test_greedy_and_sampled_rows_that_leave_at_different_times_each_equal_themselves_alone():
    backbone = Backbone(*tiny_qwen())
    backbone.stop_tokens |= set(range(0, 256, 8))
    policy = Policy(PromptReader(backbone, cache_bytes=0))
    contexts = policy.reader.read([Message("Why? " * (1 + row % 5)) for row in range(24)], ASK)
    greedy = [row % 3 == 0 for row in range(24)]
    together = decode(policy, contexts, range(24), temperature=1, max_new_tokens=20, greedy=greedy)
    assert len({len(completion.tokens) for completion in together}) > 5
    for row, completion in enumerate(together):
        assert [completion] == decode(policy, [contexts[row]], [row], temperature=1 - greedy[row], max_new_tokens=20)


def test_the_attention_kernels_agree():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 4, 3, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, scale=0.3)
    torch.testing.assert_close(attend(queries, keys, values, None, 0.3), expected)
    torch.testing.assert_close(attend_head_by_head(None, queries, keys, values, None, 0.3)[0].transpose(1, 2), expected)
