"""Encoding several images at once, and Qwen2.5-VL's windows in one call."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.backbone import feature_cache
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from support.datasets import noise_image, picture
from support.tiny_models import tiny_qwen, tiny_qwen3, tiny_smolvlm

# In image tokens. A window is 4 x 4, so these have whole, cut and single windows.
GRIDS = [(8, 8), (9, 6), (1, 5), (3, 3)]


def attention_calls():
    return mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)


def test_all_windows_of_all_images_take_one_call_and_match_the_stock_tower():
    model, processor = tiny_qwen()
    images = [noise_image(seed, (28 * columns, 28 * rows)) for seed, (rows, columns) in enumerate(GRIDS)]
    with attention_calls() as ours:
        encoded = Backbone(model, processor).encode(images)
    inputs = processor.image_processor(images, do_resize=False, return_tensors="pt")
    with attention_calls() as stock:
        expected = model.get_image_features(**inputs).pooler_output
    # The tower has one layer of windows, and one over whole images.
    assert (ours.call_count, stock.call_count) == (1 + len(images), (4 + 6 + 2 + 1) + len(images))
    torch.testing.assert_close([each.tokens for each in encoded], list(expected), atol=1e-4, rtol=0)
    assert [(each.rows, each.columns) for each in encoded] == GRIDS


@pytest.mark.parametrize(
    ("make", "sizes"),
    [(tiny_qwen, [(84, 140), (252, 56)]), (tiny_qwen3, [(96, 160), (288, 64)]), (tiny_smolvlm, [(64, 64)] * 2)],
)
def test_an_image_has_the_same_features_alone_and_memory_of_its_own(make, sizes):
    backbone, images = Backbone(*make()), [noise_image(seed, size) for seed, size in enumerate(sizes)]
    for image, together in zip(images, backbone.encode(images), strict=True):
        torch.testing.assert_close(vars(together), vars(backbone.encode([image])[0]), atol=1e-4, rtol=0)
        assert together.tokens.untyped_storage().nbytes() == together.tokens.nbytes


def test_training_never_uses_features_that_had_batch_mates(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_KEEP_FREE_BYTES", 0)
    batches, encode = [], Backbone.encode_trunks
    monkeypatch.setattr(Backbone, "encode_trunks", lambda self, some: batches.append(len(some)) or encode(self, some))
    ask = AskSettings(prompt="", max_new_tokens=1, image_fit=ImageFit(max_pixels=56 * 56, multiple=28))
    messages = [Message("What?", (picture(noise_image(seed, (56, 56))),)) for seed in range(4)]
    backbone = Backbone(*tiny_qwen())

    def batches_of_a_new_reader(encoded_pixels):
        reader = PromptReader(backbone, 1 << 24)
        reader.images.disk_cache = feature_cache.FeatureCache(tmp_path / "features", "encoder", 1e9)
        reader.images.encoded_pixels = encoded_pixels
        batches.clear()
        reader.read(messages, ask, prefill=False)
        return list(batches)

    assert batches_of_a_new_reader(2.5 * 56 * 56) == [3, 1]
    assert batches_of_a_new_reader(2.5 * 56 * 56) == []
    assert batches_of_a_new_reader(0) == [1, 1, 1]
    assert batches_of_a_new_reader(0) == []
