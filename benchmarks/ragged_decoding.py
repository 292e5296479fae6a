"""Decoding responses of very unequal length, beside another checkout such as release 5c502b5.

    python benchmarks/ragged_decoding.py OTHER_CHECKOUT [--responses 480]

A twentieth of the responses have 400 tokens, and the others are log-normal, so that the median is 40. Each checkout
runs in a process of its own, with the batch size that its `mine` uses. Prompts are read beforehand, and no two rows
share one. The model does all its work, and its logits are then bent to count down to the stop token.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def heavy_tailed(count, median, longest):
    """At even quantiles, so that a small sample has the shape too."""
    short = count - max(1, count // 20)
    middle = statistics.NormalDist().inv_cdf(count / 2 / short)
    scores = (statistics.NormalDist().inv_cdf((n + 0.5) / short) - middle for n in range(short))
    lengths = [max(1, min(longest, round(median * 2**score))) for score in scores] + [longest] * (count - short)
    random.Random(0).shuffle(lengths)
    return lengths


def count_down(backbone, longest):
    """Make each token say how many are left. Returns the token for a number."""
    import torch

    first, fed = min(1000, backbone.vocabulary_size // 4), {}
    embed, logits = backbone.embed, backbone.logits

    def remembering(tokens):
        fed["tokens"] = tokens
        return embed(tokens)

    def bent(hidden):
        counts = (fed["tokens"] > first + 1) & (fed["tokens"] <= first + longest)
        following = torch.where(counts, fed["tokens"] - 1, backbone.end_token)
        return logits(hidden).scatter_(1, following[:, None], 100.0)

    backbone.embed, backbone.logits = remembering, bent
    return lambda number: first + number


def measure(model, lengths):
    """In the checkout that `gpro_data` is imported from."""
    from PIL import Image

    import gpro_data
    from gpro_data.core.records import Message
    from gpro_data.inference.local import MAX_SEQUENCES
    from gpro_data.models.assistant import picture_from

    assistant, cap = gpro_data.load(model), max(lengths)
    policy, picture = assistant.policy, picture_from(Image.new("RGB", (112, 112), "white"))
    messages = [Message("What does the chart show? " * (1 + n), (picture,)) for n in range(8)]
    read, token_for = policy.reader.read(messages, assistant.settings), count_down(policy.backbone, cap)
    contexts = [
        replace(context, prompt=replace(context.prompt, ids=[*context.prompt.ids[:-1], token_for(length)]))
        for context, length in ((read[n % len(read)], length) for n, length in enumerate(lengths))
    ]
    rows = min(MAX_SEQUENCES[policy.backbone.device.type], len(lengths) // 2)
    try:
        from gpro_data.models.generation import Decoder, Request, Sampling
    except ImportError:  # Before rows could join a batch.
        from gpro_data.models.decoding import decode

        started, completions, live = time.perf_counter(), [], None
        for batch in (contexts[start : start + rows] for start in range(0, len(contexts), rows)):
            completions += decode(policy, batch, range(len(batch)), temperature=1, max_new_tokens=cap)
    else:
        started, decoder = time.perf_counter(), Decoder(policy, rows)
        completions = [decoder.submit(Request(each, seed, cap, Sampling(1))) for seed, each in enumerate(contexts)]
        while decoder.busy:
            decoder.advance()
        live = decoder.live_slots / decoder.contested_slots
    seconds = time.perf_counter() - started
    assert [len(each.tokens) for each in completions] == lengths
    return {"seconds": seconds, "live": live}


def measure_in(checkout, model, lengths):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "gpro_data").symlink_to(checkout.resolve())
        script = f"import json, ragged_decoding as it; print(json.dumps(it.measure({str(model)!r}, {lengths})))"
        paths = {"PYTHONPATH": os.pathsep.join([folder, str(CHECKOUT / "benchmarks")])}
        command = [sys.executable, "-c", script]
        return json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | paths))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("other", type=Path, nargs="?", help="the folder that holds its pyproject.toml")
    given.add_argument("--tiny", action="store_true", help="only check that this runs, on a tiny model")
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--responses", type=int, default=480)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if options.tiny:
            sys.path.insert(0, str(CHECKOUT / "tests"))
            from support.tiny_models import save_guessing_student

            lengths = heavy_tailed(8, median=2, longest=6)
            ours = theirs = measure(save_guessing_student(Path(folder)), lengths)
        elif not (options.other / "pyproject.toml").is_file():
            parser.error(f"{options.other} has no pyproject.toml")
        else:
            lengths = heavy_tailed(options.responses, median=40, longest=400)
            ours, theirs = (measure_in(checkout, options.model, lengths) for checkout in (CHECKOUT, options.other))
    print(f"{len(lengths)} responses, {sum(lengths):,} tokens, median {statistics.median(lengths):.0f}")
    for name, result in (("This checkout", ours), ("The other", theirs)):
        print(f"{name}: {result['seconds']:.1f} s, {sum(lengths) / result['seconds']:.0f} tokens/s")
    print(
        f"This one is {theirs['seconds'] / ours['seconds']:.2f} times as fast. While rows were waiting, "
        f"{ours['live']:.1%} of its decoded slots held a live row."
    )


if __name__ == "__main__":
    main()
