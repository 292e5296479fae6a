"""That the trainer's caches stay within their budget over a 30K curriculum.

    python benchmarks/training_caches.py

The model is tiny, so the budget is too: what matters is that 30,000 distinct rows would need many times as much.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import psutil
import torch

from gpro_data.core.records import Message
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from support.datasets import noise_image, picture
from support.tiny_models import tiny_qwen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs, on 50 rows")
    budget, reported = (500_000, [50]) if parser.parse_args().tiny else (8_000_000, [3_000, 10_000, 30_000])
    torch.set_num_threads(1)
    reader, needed = PromptReader(Backbone(*tiny_qwen()), budget), 0
    ask = AskSettings(prompt="", max_new_tokens=8, image_fit=ImageFit(max_pixels=3136, multiple=28))
    for first in range(0, reported[-1], 50):
        messages = [Message(f"What is value {n}?", (picture(noise_image(n)),)) for n in range(first, first + 50)]
        needed += sum(part.nbytes for each in reader.read(messages, ask) for part in each.segments + each.images)
        if first + 50 in reported:
            print(
                f"{first + 50:,} rows, which would take {needed / 1e6:,.0f} MB: {reader.cached_bytes / 1e6:.1f} MB "
                f"cached of {budget / 1e6:.0f}, {psutil.Process().memory_info().rss / 1e6:.0f} MB in all",
                flush=True,
            )


if __name__ == "__main__":
    main()
