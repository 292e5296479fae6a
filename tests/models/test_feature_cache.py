import pytest
import torch

import gpro_data
from gpro_data.core.records import Picture
from gpro_data.core.settings import ImageFit
from gpro_data.models.backbone import feature_cache
from gpro_data.models.backbone.families import ImageFeatures
from gpro_data.models.backbone.model import Backbone
from support.datasets import noise_image
from support.training import train

FIT = ImageFit(max_pixels=3136)


@pytest.fixture(autouse=True)
def any_disk(monkeypatch):
    monkeypatch.setattr(feature_cache, "_KEEP_FREE_BYTES", 0)


@pytest.fixture
def encoded(monkeypatch):
    images, encode = [], Backbone.encode
    monkeypatch.setattr(Backbone, "encode", lambda self, batch: images.extend(batch) or encode(self, batch))
    return images


def test_all_stages_together_encode_each_image_once(student, tmp_path, encoded, query):
    from support.datasets import digit_rows, write_jsonl

    data = write_jsonl(tmp_path / "rows.jsonl", digit_rows(tmp_path, 10))
    gpro_data.mine(student, data, prompt="plain", max_new_tokens=4)
    gpro_data.attribute("probe")
    checkpoint = train(gpro_data.build_curriculum().folder, tune="lora", ppo={"steps": 1}).checkpoint
    gpro_data.evaluate(checkpoint, data=data)
    gpro_data.mine(checkpoint, rollouts=0)
    assert len(encoded) == 10
    gpro_data.load(checkpoint).ask("What is this?", noise_image(99))
    assert len(list(tmp_path.glob("gpro-run/features/*/*"))) == 10, "what people ask about is not kept"


def test_a_model_that_is_timed_second_pays_for_its_images_too(mined, student, monkeypatch, query):
    put = feature_cache.FeatureCache.put
    monkeypatch.setattr(feature_cache.FeatureCache, "put", lambda self, *given: put(self, *given[:3], 1000))
    data = query("SELECT location FROM sources")[0][0]
    for prompt in ("plain", "brief"):
        (result,) = gpro_data.evaluate(student, data=data, prompt=prompt, max_new_tokens=2, max_pixels=3200, limit=3)
    assert result.model.seconds_per_answer >= 1000


def test_it_stays_within_its_size_and_still_hits_in_an_epoch_that_is_larger(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "_SHARDS", 1)
    monkeypatch.setattr(
        feature_cache.FeatureCache, "path", lambda self, picture, _: self.folder / "00" / picture.digest
    )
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
