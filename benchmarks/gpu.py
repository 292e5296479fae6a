"""Full-size Qwen2.5-VL with random weights: the invariants in bfloat16, speeds, running out of memory, and a PPO step.

    python benchmarks/gpu.py [--sizes 3b 7b]

Nothing is downloaded. Questions have one, two or three images. Responses end at random, after a sixth of the cap on
average, so that a few run to the cap. It uses one GPU, and starts no vLLM.
"""

import argparse
import gc
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import torch

from gpro_data import TrainConfig
from gpro_data.core.records import Kind, Question
from gpro_data.core.settings import AskSettings, ImageFit
from gpro_data.data.curriculum_folder import Example
from gpro_data.data.images.pixels import prepare_image
from gpro_data.inference.local import MAX_SEQUENCES, read_what_fits, roomy_decoder
from gpro_data.models.backbone.model import Backbone
from gpro_data.models.backbone.prefill import PromptReader
from gpro_data.models.checkpoint import GPRShape
from gpro_data.models.decoding.schedule import CudaGraph
from gpro_data.models.devices import pick_device
from gpro_data.models.generation import Decoder, Request, Sampling, decode, schedule_for
from gpro_data.models.gpr.modules import GPRModules
from gpro_data.models.policy import Policy
from gpro_data.models.scoring import Scorer
from gpro_data.prompts.templates import builtin_template, student_message
from gpro_data.training.distributed import ProcessGroup
from gpro_data.training.ppo.algorithm import PPO
from gpro_data.training.ppo.rollouts import replay
from gpro_data.training.trainer import Trainer
from support.datasets import noise_image, picture
from support.tiny_models import full_size_qwen, tiny_qwen

# The mean difference between two routes to one log-probability that bfloat16's rounding can explain.
ROUNDING = 0.08
ROLLOUTS = 4


def timed(work, device):
    """Seconds, and the most memory held meanwhile."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    work()
    if device.type != "cuda":
        return time.perf_counter() - started, "memory not measured on a CPU"
    torch.cuda.synchronize()
    return time.perf_counter() - started, f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB at peak"


def new_gpr(backbone, spread=0.0):
    torch.manual_seed(0)
    gpr = GPRModules(GPRShape.for_decoder(backbone.hidden_size, backbone.layer_count))
    for layer in gpr.layers:
        for linear in (layer.perception.out, layer.reasoning.out, layer.controller.head):
            linear.weight.data += spread * torch.randn_like(linear.weight)
    return gpr.to(backbone.device)


def stock_inputs(backbone, message, ask, copies=1):
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": message.text}]}]
    text = backbone.processor.apply_chat_template(turn, add_generation_prompt=True)
    image = prepare_image(message.pictures[0], ask.image_fit)
    inputs = backbone.processor(text=[text] * copies, images=[image] * copies, do_resize=False, return_tensors="pt")
    return inputs.to(backbone.device)


@torch.no_grad()
def invariants(reader, messages, ask, tokens):
    backbone, contexts = reader.backbone, reader.read(messages, ask)

    def run(gpr, **options):
        return decode(
            Policy(reader, gpr), contexts, range(len(contexts)), temperature=1, max_new_tokens=tokens, **options
        )

    def gap(gpr, completions, rows):
        chosen = [completions[row] for row in rows]
        traces = [each.trace for each in chosen]
        scores = replay(Scorer(backbone, gpr), [contexts[row] for row in rows], chosen, 1)
        return max(
            float((getattr(scores, name).cpu() - torch.cat([getattr(trace, name) for trace in traces])).abs().mean())
            for name in ("log_probs", "route_log_probs")
        )

    eager_steps = replace(schedule_for(backbone.device), replayed=lambda step: step)
    untrained, gpr = run(new_gpr(backbone)), new_gpr(backbone, spread=0.02)
    routed, eager = run(gpr), run(gpr, schedule=eager_steps)

    inputs, response = (
        stock_inputs(backbone, messages[0], ask),
        torch.tensor([untrained[0].tokens], device=backbone.device),
    )
    for name, added in (
        ("input_ids", response),
        ("attention_mask", response * 0 + 1),
        ("mm_token_type_ids", response * 0),
    ):
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], added], 1)
    logits = backbone.family.model(**inputs, logits_to_keep=tokens + 1).logits[0, :-1].float()
    logits[:, backbone.banned_tokens] = -torch.inf
    stock = logits.log_softmax(-1).gather(1, response.T)[:, 0].cpu()

    def differing(first, second):
        return sum(a.tokens != b.tokens for a, b in zip(first, second, strict=True))

    return [
        ("untrained GPR equals its base (rows that differ)", differing(untrained, run(None)), 0),
        ("a replayed step equals an eager one (rows that differ)", differing(routed, eager), 0),
        (
            "log-probs match transformers' (mean gap)",
            float((stock - untrained[0].trace.log_probs).abs().mean()),
            ROUNDING,
        ),
        ("replayed rollouts have ratio 1 (mean gap)", gap(gpr, routed, range(len(contexts))), ROUNDING),
        ("padded equals alone (mean gap)", gap(gpr, routed, [0]), ROUNDING),
    ]


def decoding_speed(reader, message, ask, batch, tokens):
    """From runs of two lengths, so that reading the prompt is left out of all three."""
    backbone, contexts = reader.backbone, reader.read([message] * batch, ask)  # Each a context of its own.
    inputs, gpr = stock_inputs(backbone, message, ask, batch), new_gpr(backbone)

    def ours(modules):
        return lambda count: decode(
            Policy(reader, modules), contexts, range(batch), temperature=0, max_new_tokens=count
        )

    def generate(count):
        backbone.family.model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)

    steps, short = {}, max(1, tokens // 8)
    for name, run in (("generate", generate), ("base", ours(None)), ("routed", ours(gpr))):
        run(short)
        (few, _), (many, memory) = (timed(lambda run=run, n=n: run(n), backbone.device) for n in (short, tokens))
        steps[name] = (many - few) / (tokens - short)
        print(f"  batch {batch}, {name}: {batch / steps[name]:,.0f} tokens/s, {memory}")
    print(f"  batch {batch}: routing costs {steps['routed'] / steps['base']:.2f} times the base", flush=True)


def vision_speed(reader, questions, ask):
    backbone, images = reader.backbone, [prepare_image(each.pictures[0], ask.image_fit) for each in questions[:4]]
    backbone.encode(images)
    for name, batches in (("one at a time", [[image] for image in images]), ("together", [images])):
        seconds, memory = timed(lambda batches=batches: list(map(backbone.encode, batches)), backbone.device)
        print(f"  vision tower, {name}: {len(images) / seconds:.1f} images/s, {memory}", flush=True)


def ragged_speed(reader, messages, ask):
    """Rollouts as `mine` decodes them, three batches' worth. Returns the share of live slots while rows waited."""
    device, contexts = reader.backbone.device, read_what_fits(reader, messages, ask)
    most = MAX_SEQUENCES[device.type] if device.type == "cuda" else ROLLOUTS
    decoder, rows = roomy_decoder(Policy(reader), most), []
    for number in range(3 * most // ROLLOUTS):
        context = replace(contexts[number % len(contexts)])
        rows += [
            decoder.submit(Request(context, len(rows) + n, ask.max_new_tokens, Sampling(1))) for n in range(ROLLOUTS)
        ]
    seconds, memory = timed(lambda: drain(decoder), device)
    lengths = sorted(len(row.tokens) for row in rows)
    print(
        f"  {len(rows)} ragged rollouts, median {lengths[len(rows) // 2]} tokens and longest {lengths[-1]}: "
        f"{sum(lengths) / seconds:,.0f} tokens/s, {memory}",
        flush=True,
    )
    return decoder.live_slots / decoder.contested_slots


def drain(decoder):
    """Returns the fewest rows that it allowed itself."""
    least = decoder.limit.rows
    while decoder.busy:
        decoder.advance()
        least = min(least, decoder.limit.rows)
    return least


@contextmanager
def cramped(device, spare_bytes):
    """Only this process's allocator is held back."""
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + spare_bytes) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def recovery(reader, message, ask):
    """64 rows in the memory of 20 prompts, and then more rows with all of it. Returns the checks."""
    backbone, (context,), decoder = reader.backbone, reader.read([message], ask), Decoder(Policy(reader), 64)

    def submit(count):
        return [decoder.submit(Request(replace(context), seed, 16, Sampling(1))) for seed in range(count)]

    rows = submit(64)
    with cramped(backbone.device, 20 * context.length * backbone.cache_shape.bytes_per_token + (1 << 29)):
        least = drain(decoder)
    rows += submit(1024)
    drain(decoder)
    print(f"  out of memory: the batch went from 64 rows to {least}, and back to {decoder.limit.rows}")
    return [
        ("no row is lost to another's memory (rows lost)", sum(row.out_of_memory for row in rows), 0),
        ("the batch recovers (rows still missing)", 64 - decoder.limit.rows, 0),
    ]


def report(checks):
    for name, value, limit in checks:
        print(f"  {name}: {value:.3g}, {'holds' if value <= limit else 'FAILS'}", flush=True)
    return all(value <= limit for _, value, limit in checks)


def benchmark(size, options, device):
    model, processor = tiny_qwen(spread=0.05) if size == "tiny" else full_size_qwen(size, device)
    backbone = Backbone(model.to(device, torch.bfloat16) if size == "tiny" else model, processor)
    backbone.stop_tokens = {-1}
    side = 112 if size == "tiny" else 1000
    ask = AskSettings(
        prompt=builtin_template("think"),
        max_new_tokens=options.cap,
        image_fit=ImageFit(max_pixels=1280 * 28**2, multiple=28),
    )
    questions = [
        Question(
            "What is the sum? " * (1 + n % 4),
            ("7",),
            pictures=tuple(picture(noise_image(3 * n + k, (side, side))) for k in range((1, 3, 1, 2)[n % 4])),
        )
        for n in range(max(4, options.questions))
    ]
    messages = [student_message(ask.prompt, question) for question in questions[:4]]
    reader = PromptReader(backbone, cache_bytes=4 << 30)

    print(f"Qwen2.5-VL {size} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}")
    held = report(invariants(reader, messages, ask, min(options.tokens, 64)))
    vision_speed(reader, questions, ask)
    for batch in options.batches:
        decoding_speed(reader, messages[0], ask, batch, options.tokens)

    backbone.stop_tokens = set(range(0, backbone.vocabulary_size, max(2, options.cap // 6)))
    checks = [("slots are live while rows wait (share that is not)", 1 - ragged_speed(reader, messages, ask), 0.1)]
    if device.type == "cuda":
        checks += [
            *recovery(reader, messages[0], ask),
            ("steps run as CUDA graphs (failures)", CudaGraph.has_failed, 0),
        ]
    held &= report(checks)

    examples = [Example(question, Kind.REASONING, ()) for question in questions]
    config = TrainConfig(tune=options.tune).changed(
        ppo={"batch_size": options.questions, "screening_rollouts": 0}  # Random weights are never right.
    )
    trainer = Trainer(Policy(reader), examples, ask, config, ProcessGroup())
    seconds, memory = timed(lambda: PPO(trainer).step(0), device)
    print(f"  {trainer.config.runtime}")
    print(
        f"  PPO step, {options.questions} x 8 rollouts of up to {options.cap} tokens: {seconds:.1f} s, {memory}",
        flush=True,
    )
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=["tiny", "3b", "7b"], default=["3b", "7b"])
    parser.add_argument("--batches", nargs="+", type=int, default=[8, 32], help="rows decoded at once")
    parser.add_argument("--tokens", type=int, default=256, help="decoded for the speeds")
    parser.add_argument("--questions", type=int, default=24, help="in the PPO step")
    parser.add_argument("--cap", type=int, default=2048, help="the most tokens of a rollout")
    parser.add_argument("--tune", choices=["lora", "gpr"], default="lora", help="in the PPO step")
    options, device, held = parser.parse_args(), pick_device(), []
    if device.type == "cpu" and options.sizes != ["tiny"]:
        sys.exit("The full sizes need a GPU. Here, give --sizes tiny.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # These two are as loading a model sets them.
    torch.backends.cuda.matmul.allow_tf32 = device.type == "cuda"
    for size in options.sizes:
        held.append(benchmark(size, options, device))
        gc.collect()
    if not all(held):
        sys.exit("A check fails.")


if __name__ == "__main__":
    main()
