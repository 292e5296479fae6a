from unittest import mock

import pytest
import torch

import gpro_data
from gpro_data.core.records import Picture
from gpro_data.core.settings import ImageFit
from gpro_data.data.images.pixels import prepare_image
from gpro_data.models.backbone import feature_cache
from gpro_data.models.backbone.families import ImageFeatures
from gpro_data.models.backbone.image_reader import ImageReader
from gpro_data.models.backbone.lora import vision_adapters, with_lora
from gpro_data.models.backbone.model import Backbone
from support.datasets import noise_image, picture
from support.tiny_models import tiny_smolvlm
from support.training import train

FIT = ImageFit(max_pixels=3136)


@pytest.fixture(autouse=True)
def any_disk(monkeypatch):
    monkeypatch.setattr(feature_cache, "_KEEP_FREE_BYTES", 0)


@pytest.fixture
def encoded(monkeypatch):
    images, encode = [], Backbone.encode_trunks
    monkeypatch.setattr(Backbone, "encode_trunks", lambda self, batch: images.extend(batch) or encode(self, batch))
    return images


@pytest.fixture
def one_shard(monkeypatch):
    cache, path = feature_cache.FeatureCache, feature_cache.FeatureCache.path
    monkeypatch.setattr(feature_cache, "_SHARDS", 1)
    monkeypatch.setattr(cache, "path", lambda self, *key: self.folder / "00" / path(self, *key).name)


def test_all_stages_together_encode_each_image_once(student, tmp_path, encoded, query):
    from support.datasets import digit_rows, write_jsonl

    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 10))
    gpro_data.mine(student, data, prompt="plain", max_new_tokens=4)
    gpro_data.attribute("probe")
    checkpoint = train(gpro_data.build_curriculum().folder, tune="lora", lora_vision=False, ppo={"steps": 1}).checkpoint
    gpro_data.evaluate(checkpoint, data=data)
    gpro_data.mine(checkpoint, rollouts=0)
    assert len(encoded) == 10
    gpro_data.load(checkpoint).ask("What is this?", noise_image(99))
    assert len(list(tmp_path.glob("gpro-run/features/*/*"))) == 10, "what people ask about is not kept"


def test_each_set_of_vision_adapters_has_its_own_features_from_one_trunk(tmp_path, monkeypatch):
    base, image = Backbone(*tiny_smolvlm()), picture(noise_image(0, (64, 64)))
    fit, cache = ImageFit(max_pixels=64 * 64, multiple=64), feature_cache.FeatureCache(tmp_path / "features", "", 1e9)
    adapted = with_lora(base, 4, vision=True)
    trunks = mock.Mock(wraps=base.family.encode_trunks)
    monkeypatch.setattr(base.family, "encode_trunks", trunks)
    reader, seen = ImageReader(adapted, 1 << 20, cache), []
    for _ in range(2):
        for weight in vision_adapters(adapted).values():
            weight.normal_()
        reader.forget()
        seen.append(reader.read([image], fit)[0][image.digest].tokens)
    assert trunks.call_count == 1 and not torch.equal(*seen)
    assert ImageReader(adapted, 0, cache).has_stored(image, fit) and ImageReader(base, 0, cache).lacks(image, fit)
    assert torch.equal(seen[-1], adapted.encode([prepare_image(image, fit)])[0].tokens)


def test_adapters_start_from_the_trunk_that_the_base_model_left_without_opening_the_image(tmp_path, encoded):
    base, image = Backbone(*tiny_smolvlm()), picture(noise_image(0, (64, 64)))
    fit, cache = ImageFit(max_pixels=64 * 64, multiple=64), feature_cache.FeatureCache(tmp_path / "features", "", 1e9)
    ImageReader(base, 0, cache).read([image], fit)
    adapted, prepare = ImageReader(with_lora(base, 4, vision=True), 0, cache), mock.Mock()
    for reader in (adapted.trunks(), adapted):
        assert image.digest in reader.read([image], fit, prepare)[0]
    assert len(encoded) == 1 and not prepare.called


def test_the_base_models_trunks_never_push_its_features_out(tmp_path, one_shard):
    base, fit = Backbone(*tiny_smolvlm()), ImageFit(max_pixels=64 * 64, multiple=64)
    images = [picture(noise_image(seed, (64, 64))) for seed in range(3)]
    (trunk,) = base.encode_trunks([prepare_image(images[0], fit)])
    room_for_one_trunk = feature_cache.FeatureCache(tmp_path / "features", "", trunk.nbytes + 256)
    reader = ImageReader(base, 0, room_for_one_trunk)
    reader.read(images, fit)
    assert all(reader.has_stored(image, fit) for image in images)


def test_a_model_that_is_timed_second_pays_for_its_images_too(mined, student, monkeypatch, query):
    put = feature_cache.FeatureCache.put
    monkeypatch.setattr(feature_cache.FeatureCache, "put", lambda self, *given: put(self, *given[:3], 1000))
    data = query("SELECT location FROM sources")[0][0]
    for prompt in ("plain", "brief"):
        (result,) = gpro_data.evaluate(student, data=data, prompt=prompt, max_new_tokens=2, max_pixels=3200, limit=3)
    assert result.model.seconds_per_answer >= 1000


def test_it_stays_within_its_size_and_still_hits_in_an_epoch_that_is_larger(tmp_path, one_shard):
    cache, hits = feature_cache.FeatureCache(tmp_path / "features", "encoder", 90_000), 0
    for number in list(range(25)) * 3:
        picture, features = Picture(str(number), bytes), ImageFeatures(torch.full((4, 256), float(number)), 2, 2)
        if found := cache.get(picture, FIT, "cpu"):
            hits += torch.equal(found[0].tokens, features.tokens)
        else:
            cache.put(picture, FIT, features, 1)
        assert sum(path.stat().st_size for path in cache.folder.glob("*/*")) <= 90_000
    assert hits > 15
    before = set(cache.folder.glob("*/*"))
    cache.put(Picture("quickly made", bytes), FIT, features, seconds=1e-5)
    assert set(cache.folder.glob("*/*")) == before, "a full cache is not churned by what a GPU remakes at once"


def test_a_damaged_file_or_another_encoder_is_a_miss(tmp_path):
    cache, picture = feature_cache.FeatureCache(tmp_path / "features", "encoder", 1e9), Picture("digest", bytes)
    cache.put(picture, FIT, features := ImageFeatures(torch.randn(4, 8), 2, 2, (torch.randn(4, 8),)), 1.5)
    found, seconds = cache.get(picture, FIT, "cpu")
    torch.testing.assert_close((vars(found), seconds), (vars(features), 1.5), atol=0, rtol=0)
    assert feature_cache.FeatureCache(cache.folder, "other", 1e9).get(picture, FIT, "cpu") is None
    cache.path(picture, FIT).write_bytes(b"cut short")
    assert cache.get(picture, FIT, "cpu") is None
