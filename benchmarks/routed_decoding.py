"""What routing costs a token, beside the base model in the same decode loop.

    python benchmarks/routed_decoding.py [--model smolvlm-256m] [--batches 8 64]

Untrained controllers send tokens down the paths at 73/17/10. The two models take turns step by step, so that
both meet the same machine, and the medians of their steps are reported.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch

import gpro_data
from gpro_data.core.records import Message
from gpro_data.data.charts import draw_chart, invent_charts
from gpro_data.models.assistant import picture_from
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.generation import Decoder, Request, Sampling
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.models.policy import Policy
from support.tiny_models import save_guessing_student


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on a tiny model")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if options.tiny:
            vars(options).update(model=save_guessing_student(Path(folder)), batches=[2], tokens=4)
        model = gpro_data.load(options.model)
    reader, backbone = model.policy.reader, model.policy.backbone
    backbone.stop_tokens = {-1}  # Every row stays in the batch to the end.
    messages = []
    with tempfile.TemporaryDirectory() as folder:
        for chart, *_ in invent_charts(min(8, *options.batches), seed=0):
            draw_chart(chart, path := Path(folder) / "chart.png")
            messages.append(Message("Describe the chart in detail.", (picture_from(path),)))
    contexts = reader.read(messages, model.settings)
    gpr = GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count)).to(backbone.device)

    for batch, temperature in itertools.product(options.batches, (0, 1)):
        decoders = {"base": Decoder(Policy(reader), batch), "routed": Decoder(Policy(reader, gpr), batch)}
        prompts = [replace(contexts[row % len(contexts)]) for row in range(batch)]  # Copies, which share no keys.
        requests = [Request(each, seed, options.tokens, Sampling(temperature)) for seed, each in enumerate(prompts)]
        rows = {name: [decoder.submit(each) for each in requests] for name, decoder in decoders.items()}
        times = {name: [] for name in decoders}
        while decoders["base"].busy:
            for name, decoder in decoders.items():
                started, before = time.perf_counter(), rows[name][0].decoded
                decoder.advance()
                times[name].append(1000 * (time.perf_counter() - started) / (rows[name][0].decoded - before))
        counts = torch.cat([row.completion().trace.routes for row in rows["routed"]]).flatten().bincount()
        base, routed = map(statistics.median, times.values())
        shares = "/".join(f"{100 * count / counts.sum():.0f}" for count in counts)
        print(
            f"temperature {temperature}, {backbone.dtype}, batch {batch}: base {base:.1f} ms a step, "
            f"routed {routed:.1f} ms at {shares}: {routed / base:.2f} times"
        )


if __name__ == "__main__":
    main()
