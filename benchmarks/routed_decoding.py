"""What routing costs a token, beside the base model in the same decode loop.

    python benchmarks/routed_decoding.py [--model smolvlm-256m] [--batch 8]

Untrained controllers send tokens down the paths at 73/17/10. The two models take turns, and medians are reported.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch

import gpro_data
from gpro_data.core.records import Message
from gpro_data.data.charts import draw_chart, invent_charts
from gpro_data.models.assistant import picture_from
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.generation import decode
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.models.policy import Policy
from support.tiny_models import save_guessing_student


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on a tiny model")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        if options.tiny:
            vars(options).update(model=save_guessing_student(Path(folder)), batch=2, tokens=4, turns=1)
        model = gpro_data.load(options.model)
    reader, backbone = model.policy.reader, model.policy.backbone
    backbone.stop_tokens = {-1}  # Every row stays in the batch to the end.
    messages = []
    with tempfile.TemporaryDirectory() as folder:
        for chart, *_ in invent_charts(options.batch, seed=0):
            draw_chart(chart, path := Path(folder) / "chart.png")
            messages.append(Message("Describe the chart in detail.", (picture_from(path),)))
    contexts = reader.read(messages, model.settings)
    gpr = GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count)).to(backbone.device)

    for temperature in (0, 1):
        times = {"base": [], "routed": []}
        for _ in range(options.turns):
            for name, policy in (("base", Policy(reader)), ("routed", Policy(reader, gpr))):
                started = time.perf_counter()
                done = decode(
                    policy, contexts, range(len(contexts)), temperature=temperature, max_new_tokens=options.tokens
                )
                times[name].append(1000 * (time.perf_counter() - started) / options.tokens)
        counts = torch.cat([each.trace.routes for each in done]).flatten().bincount()
        base, routed = map(statistics.median, times.values())
        shares = "/".join(f"{100 * count / counts.sum():.0f}" for count in counts)
        print(
            f"temperature {temperature}, {backbone.dtype}, batch {options.batch}: base {base:.1f} ms a step, "
            f"routed {routed:.1f} ms at {shares}: {routed / base:.2f} times"
        )


if __name__ == "__main__":
    main()
