"""Does the perception path read small print better if it attends to the vision tower's patches before they merge?

    python benchmarks/patches.py SCRATCH VARIANT...

Each variant learns to look up values in the same dense charts. The path gets its best case: it is open on every
response token, and learns together with the adapters. A rerun skips the variants that have finished.
"""

import argparse
import json
import random
import time
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

from gpro_data.core.layout import Layout
from gpro_data.core.records import Message, Picture
from gpro_data.data.charts import COLOURS, TOPICS
from gpro_data.models.backbone.attention import Packing
from gpro_data.models.backbone.families import ImageFeatures
from gpro_data.models.backbone.lora import tuned_weights, with_lora
from gpro_data.models.backbone.model import load_backbone
from gpro_data.models.backbone.prefill import Context
from gpro_data.models.backbone.tokenizer import ChatTokenizer
from gpro_data.models.catalog import resolve_model
from gpro_data.models.gpr.modules import PerceptionPath, normalise
from gpro_data.models.scoring import Scorer

LABELS = [label for labels in TOPICS.values() for label in labels]
BARS, FONT_POINTS = 24, 6
TRAIN, VALIDATION, TEST = range(240), range(240, 260), range(260, 300)
EPOCHS, CHARTS_A_STEP = 2, 2
# The rank of the decoder's adapters, whether the vision tower has some, and the paths' layers and width.
VARIANTS = {
    "base": (0, False, (), 0),
    "lora": (25, False, (), 0),
    "vision-lora": (16, True, (), 0),
    "patches": (16, False, range(1, 30, 2), 64),
    "wide-patches": (16, False, range(13, 30, 4), 192),
}


def values_of(number):
    rng = random.Random(number)
    return {label: rng.randint(100, 999) for label in rng.sample(LABELS, BARS)}


def drawn(number, file):
    values, figure = values_of(number), Figure(figsize=(4, 4), dpi=128)
    axes = figure.add_axes((0.15, 0.03, 0.8, 0.94))
    bars = axes.barh(list(values), list(values.values()), color=COLOURS[number % len(COLOURS)])
    axes.bar_label(bars, fontsize=FONT_POINTS, padding=2)
    axes.set(xlim=(0, 1100), ylim=(-1, BARS), xticks=[])
    axes.tick_params(labelsize=FONT_POINTS)
    figure.savefig(file)
    return Image.open(file).convert("RGB")


@torch.no_grad()
def encoded(backbone, number, scratch):
    """A chart's trunk, its patches as the connector gets them, and its merged tokens."""
    file = scratch / f"{number}.pt"
    if not file.exists():
        (trunk,), patches = backbone.encode_trunks([drawn(number, file.with_suffix(".png"))]), []
        with backbone.vision.connector.register_forward_pre_hook(lambda _, inputs: patches.append(inputs[0][0])):
            (merged,) = backbone.encode_rest([trunk])
        torch.save((trunk.tokens, patches[0], merged.tokens), draft := file.with_suffix(".draft"))
        draft.replace(file)
    return torch.load(file)


class PatchPaths(nn.Module):
    """The product's perception path, with each patch's row and column added so that it can follow a bar."""

    def __init__(self, layers, width):
        super().__init__()
        self.paths = nn.ModuleDict({str(layer): PerceptionPath(576, width) for layer in layers})
        for path in self.paths.values():
            path.key_value = nn.Linear(768, 2 * width)
        self.places = nn.ParameterList(torch.randn(*shape, 768) / 2 for shape in [(32, 1), (1, 32)] if layers)

    def beside(self, backbone, patches, response_tokens):
        memory = normalise(patches) + sum(self.places).flatten(0, 1)
        packing = Packing([response_tokens], backbone.device)

        def slow_paths(number, hidden, feed_forward):
            update = feed_forward(hidden)
            if str(number) not in self.paths:
                return update
            path = self.paths[str(number)]
            seen = path(normalise(hidden[-response_tokens:]), packing, path.key_value(memory)[None], None)
            return update + nn.functional.pad(seen, (0, 0, len(hidden) - response_tokens, 0))

        routed = backbone.with_parts(backbone.stack)
        routed.run_layers = lambda embeddings, at, cache, *_: backbone.run_layers(embeddings, at, cache, slow_paths)
        return routed


def trial(base, name, scratch):
    rank, vision, layers, width = VARIANTS[name]
    torch.manual_seed(0)
    backbone = with_lora(base, rank, vision=vision) if rank else base
    paths, tokenizer = PatchPaths(layers, width), ChatTokenizer(base)
    adapters = [weight.requires_grad_() for weight in tuned_weights(backbone, "lora").values()]
    picture = Picture("chart", bytes)

    def scored(number, asked):
        trunk, patches, merged = encoded(base, number, scratch)
        image = ImageFeatures(merged, 8, 8)
        if vision:
            (image,) = backbone.encode_rest([replace(image, tokens=trunk)])
        values = list(values_of(number).items())[asked]
        messages = [Message(f"What is the value of {label}?", (picture,)) for label, _ in values]
        contexts = [Context(tokenizer.prompt(message, {picture.digest: image}), ()) for message in messages]
        answers = [tokenizer.response(str(value)) for _, value in values]
        routed = paths.beside(backbone, patches, sum(map(len, answers))) if layers else backbone
        return Scorer(routed, None).score(contexts, answers), torch.tensor(answers)

    @torch.no_grad()
    def right(number):
        """The share of values whose every digit is the likeliest token, as greedy decoding would write it."""
        scores, answers = scored(number, slice(None))
        return (base.logits(scores.states).argmax(-1).view_as(answers) == answers)[:, 1:-1].all(1).float().mean().item()

    weights, started = [*adapters, *paths.parameters()], time.process_time()
    optimizer = torch.optim.AdamW([{"params": adapters, "lr": 4e-4}, {"params": paths.parameters()}], weight_decay=0)
    order = [(n, slice(epoch, None, EPOCHS)) for epoch in range(EPOCHS) for n in TRAIN] if rank else []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 1 - step * CHARTS_A_STEP / (len(order) + 1))
    )
    losses = []
    for done, (number, asked) in enumerate(order, 1):
        (loss := -scored(number, asked)[0].log_probs.mean()).backward()
        losses.append(loss.item())
        if done % CHARTS_A_STEP == 0:
            nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if done % 40 == 0:
            print(name, done, f"loss {sum(losses[-40:]) / 40:.3f}", flush=True)
    return {
        "weights": sum(weight.numel() for weight in weights),
        "seconds": time.process_time() - started,
        "validation": [right(number) for number in VALIDATION],
        "test": [right(number) for number in TEST],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    base = load_backbone(resolve_model("smolvlm-256m", Layout(options.scratch)))
    encoded(base, 0, options.scratch)
    for name in options.variants:
        if not (file := options.scratch / f"{name}.json").exists():
            file.write_text(json.dumps(trial(base, name, options.scratch)))
        result = json.loads(file.read_text())
        print(f"{name}: {sum(result['validation']) / len(VALIDATION):.1%} on the validation charts", flush=True)


if __name__ == "__main__":
    main()
