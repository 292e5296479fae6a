"""How long `improve` will take, and how much work fits into `--time`."""

import bisect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.records import Kind
from ..core.settings import StrictModel
from ..curation.curriculum.selection import MAX_DEFAULT_SIZE
from ..curation.curriculum.splits import validation_size
from ..data.curriculum_folder import Example
from ..data.images.pixels import prepare_image
from ..models.catalog import resolve_model
from ..models.loader import ModelLoader
from ..store.database import Store
from ..store.runs import Run
from ..store.sources import QuestionMaker
from ..training.config import TrainConfig, with_defaults_for
from ..training.schedule import validation_steps

# So many rows are mined first, to time them. They count towards the real run.
TRIAL_ROWS, _TRIAL_ROWS_A_GPU = 32, 256
# Probes and the experiments for targets add about this much to mining.
_AFTER_MINING = 0.5
# The most of a budget that testing may take, and the most of a round that mining may.
_TEST_SHARE, _MINING_SHARE = 0.15, 0.35
_LEAST_PPO_STEPS = 5

_TRIAL = """
SELECT samples.*, first(response ORDER BY rollout) AS response, sum(seconds) AS seconds
FROM responses JOIN samples USING (input_id) WHERE run_id = ? AND NOT held_out GROUP BY ALL ORDER BY place LIMIT ?
"""


@dataclass(frozen=True)
class Speeds:
    """Seconds on this machine, for one of each."""

    image: float
    mined_row: float  # With its rollouts, and without its images.
    warm_row: float  # Of the adapters or layers.
    gpr_row: float
    ppo_question: float
    hidden_size: int


@dataclass(frozen=True)
class Rows:
    count: int
    images: int

    def images_in(self, chosen: int) -> float:
        """About how many distinct images a random sample of the rows shows."""
        return self.images * (1 - (1 - chosen / self.count) ** (self.count / self.images)) if self.images else 0


class Plan(StrictModel):
    """Made once and stored, so that a resumed run does the same work."""

    model: str
    rows: int
    test_rows: int
    config: TrainConfig
    # If no row has a target, there is no warm start, and PPO gets its time. Unset where nothing was cut.
    ppo_steps_alone: int | None = None
    round_seconds: float
    other_seconds: float  # Encoding the images, and the test.

    def config_for(self, examples: Sequence[Example]) -> TrainConfig:
        holds = self.config.holds_responses
        has_warm_start = any(each.targets or each.look_ups or (holds and each.held) for each in examples)
        return self.config if has_warm_start else self.config.changed(ppo={"steps": self.ppo_steps_alone})


def trial_rows() -> int:
    """With fewer than fill its batch, a GPU would time its longest response and not its throughput."""
    from ..models.devices import gpus_in_use

    return _TRIAL_ROWS_A_GPU * len(gpus_in_use()) or TRIAL_ROWS


def measure_speeds(store: Store, run: Run, config: TrainConfig, rows: int, loader: ModelLoader, gpus: int) -> Speeds:
    """From the rows that `run` has mined, and from timing a little training on them."""
    from ..training.distributed import ProcessGroup
    from ..training.forecast import forecast
    from ..training.plan import suited_to
    from ..training.ppo.algorithm import ppo_steps
    from ..training.trainer import Trainer, pictures_of
    from ..training.warm_start import warm_start_phases

    trial, make_question = store.rows(_TRIAL, [run.run_id, TRIAL_ROWS]), QuestionMaker(store)
    examples = [Example(make_question(row), Kind.UNLABELLED, (row["solution"] or row["response"],)) for row in trial]
    spec = resolve_model(run.location, store.layout).fitted_to_gpu(for_lora=config.base_tune == "lora")
    config = suited_to(spec, config)
    policy = loader.load(spec)
    pictures, image = pictures_of(example.question for example in examples), 0.0
    for picture in pictures[:1] * 2:  # The first call is slow.
        started = time.perf_counter()
        policy.backbone.encode([prepare_image(picture, run.ask.image_fit)])[0].tokens.cpu()
        image = (time.perf_counter() - started) / gpus
    mining = sum(row["seconds"] or 0 for row in trial)

    # Whole layers need a sharded copy of the model, and take about as long as adapters.
    timed = config.changed(tune="lora" if config.tune == "full" else None, ppo={"steps": 1})
    timed = with_defaults_for(
        timed.changed(warm_start={"epochs": 1, "gpr_epochs": 1}), rows, policy.backbone.hidden_size
    )
    trainer = Trainer(policy, examples, run.ask, timed, ProcessGroup())
    phases = warm_start_phases(trainer)
    seconds = forecast(trainer, phases)
    warm_rows = gpus * max(1, phases[0].steps * (timed.warm_start.batch_size or 1))
    encodes_again = timed.lora_vision and not policy.backbone.family.caches_trunks  # With the adapters.
    return Speeds(
        image=image * (2 if encodes_again else 1),
        mined_row=max(mining - image * len(pictures), mining / 10) / len(trial),
        warm_row=seconds.base_warm_start / warm_rows,
        gpr_row=seconds.gpr_warm_start / warm_rows,
        ppo_question=seconds.ppo / gpus / ppo_steps(trainer) / (timed.ppo.batch_size or 1),
        hidden_size=policy.backbone.hidden_size,
    )


def make_plan(
    model: str, pool: Rows, test: Rows, speeds: Speeds, config: TrainConfig, rounds: int, budget: float | None
) -> Plan:
    """Without a `budget` in seconds, it takes every row and the default steps. With one, it cuts what does not fit."""
    answer = speeds.ppo_question / config.ppo.rollouts
    limit = math.inf if budget is None else budget

    def testing(rows: int) -> float:
        """Both models answer, and probes ask about the failures, to report which causes were fixed."""
        return test.images_in(rows) * speeds.image + 3 * rows * answer

    def mining(rows: int) -> float:
        return rows * speeds.mined_row * (1 + _AFTER_MINING)

    def encoding(rows: int) -> float:
        return pool.images_in(rows) * speeds.image

    test_rows = _most(test.count, lambda rows: testing(rows) <= _TEST_SHARE * limit)
    left = limit - testing(test_rows)
    rows = _most(pool.count, lambda rows: encoding(rows) + rounds * mining(rows) <= _MINING_SHARE * left)
    left = (left - encoding(rows)) / rounds - mining(rows)

    validation = validation_size(rows)
    size = min(rows - validation, MAX_DEFAULT_SIZE)
    whole = with_defaults_for(config, size, speeds.hidden_size)
    epochs, gpr_epochs, batch = (
        whole.warm_start.epochs or 0,
        whole.warm_start.gpr_epochs or 0,
        whole.ppo.batch_size or 1,
    )
    warm = size * (epochs * speeds.warm_row + gpr_epochs * speeds.gpr_row)
    check = 2 * validation * answer  # With the slow paths on and off.

    def ppo(steps: int) -> float:
        checks = len(validation_steps(steps, whole.ppo.validations) - {0})
        return steps * batch * speeds.ppo_question + checks * check

    steps = whole.ppo.steps_for(size)
    left -= 1.5 * check

    def steps_within(seconds: float) -> int:
        return max((n for n in range(_LEAST_PPO_STEPS, steps + 1) if ppo(n) <= seconds), default=0)

    alone = None
    # The warm start gives most of the gain, so PPO is cut first.
    if warm + ppo(steps) > left:
        part = min(1, max(left / warm, 0.1)) if warm else 1
        alone = steps_within(left) or min(steps, _LEAST_PPO_STEPS)
        steps = steps_within(left - part * warm)
        shorter = {"epochs": round(part * epochs, 2), "gpr_epochs": round(part * gpr_epochs, 2)}
        # Uncut, its length is left to `train`, which knows the curriculum and may need less.
        config, warm = config.changed(warm_start=shorter if part < 1 else None, ppo={"steps": steps}), part * warm
    return Plan(
        model=model,
        rows=rows,
        test_rows=test_rows,
        config=config,
        ppo_steps_alone=alone,
        round_seconds=mining(rows) + warm + 1.5 * check + ppo(steps),
        other_seconds=encoding(rows) + testing(test_rows),
    )


def _most(count: int, fits: Callable[[int], bool]) -> int:
    """The most rows that fit, but at least as many as a trial has."""
    return min(count, max(TRIAL_ROWS, bisect.bisect(range(1, count + 1), False, key=lambda rows: not fits(rows))))
