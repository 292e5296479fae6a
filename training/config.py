"""Training settings and their defaults, checked before any weights load.

Defaults that decide the weights follow from the curriculum and the model alone, so that a run can move to other
hardware. `sizing.py` fills in the rest.
"""

import math
import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from ..core.errors import UsageError, first_line
from ..core.layout import PathLike
from ..core.settings import StrictModel, first_problem
from ..core.statistics import two_figures
from ..models.checkpoint import HEAD_SIZE, SlowPath, Tune
from .schedule import steps_for

RECIPES = ("paper-3b", "paper-7b")
Method = Literal["lora", "plain-lora", "gpr", "full"]
Ablation = Literal["perception", "reasoning", "calibration", "labels"]


def _shares(values: tuple[float, float, float]) -> tuple[float, float, float]:
    if min(values) < 0 or not math.isclose(sum(values), 1, abs_tol=1e-6):
        raise ValueError("the fast, perception and reasoning shares must add up to 1")
    return values


Shares = Annotated[tuple[float, float, float], AfterValidator(_shares)]


class RouteBudgets(StrictModel):
    """Route shares by the row's label. In a default curriculum they mix to the paper's 73/17/10."""

    perception: Shares = (0.68, 0.28, 0.04)
    reasoning: Shares = (0.68, 0.12, 0.20)
    unlabelled: Shares = (0.68, 0.20, 0.12)
    solved: Shares = (0.93, 0.05, 0.02)


class GPRConfig(StrictModel):
    """The shape of new GPR modules. Widths that are unset grow with the model."""

    layer_spacing: int = Field(default=2, gt=0)
    path_width: int | None = Field(default=None, gt=0, multiple_of=HEAD_SIZE)
    controller_width: int | None = Field(default=None, gt=0, multiple_of=HEAD_SIZE)


class WarmStartConfig(StrictModel):
    epochs: float | None = Field(default=None, ge=0)
    gpr_epochs: float | None = Field(default=None, ge=0)
    batch_size: int | None = Field(default=None, gt=0)
    learning_rate: float | None = Field(default=None, gt=0)
    decoder_learning_rate: float | None = Field(default=None, gt=0)
    budget_weight: float = Field(default=1.0, ge=0)
    budgets: RouteBudgets = RouteBudgets()


class RewardConfig(StrictModel):
    """The paper's alpha_c, alpha_l, c_p and c_r (equations 4 to 6), and our price on length."""

    cost_weight: float = Field(default=0.1, ge=0)
    calibration_weight: float = Field(default=0.2, ge=0)
    length_weight: float | None = Field(default=None, ge=0)
    perception_cost: float = Field(default=1.0, ge=0)
    reasoning_cost: float = Field(default=1.0, ge=0)

    @model_validator(mode="after")
    def _right_outranks_wrong(self) -> Self:
        cost = self.cost_weight * max(self.perception_cost, self.reasoning_cost)
        if cost + self.calibration_weight + (self.length_weight or 0) >= 1:
            raise ValueError(
                "cost_weight times the larger cost, plus calibration_weight and length_weight, must stay below 1, "
                "or a wrong answer could outrank a right one"
            )
        return self


class PPOConfig(StrictModel):
    steps: int | None = Field(default=None, ge=0)  # Unset: as many as `epochs` take.
    epochs: float | None = Field(default=None, ge=0)
    batch_size: int | None = Field(default=None, gt=0)
    rollouts: int = Field(default=8, ge=2)
    # So many rollouts come first, and a question gets the rest only if these disagree. 0 samples all at once.
    screening_rollouts: int | None = Field(default=None, ge=0)
    supervised_weight: float | None = Field(default=None, ge=0)  # Of a row's target, where all its rollouts are wrong.
    temperature: float = Field(default=1.0, gt=0)
    minibatches: int | None = Field(default=None, gt=0)
    passes: int = Field(default=1, gt=0)
    learning_rate: float | None = Field(default=None, gt=0)
    controller_learning_rate: float | None = Field(default=None, gt=0)
    decoder_learning_rate: float | None = Field(default=None, gt=0)
    clip: float = Field(default=0.2, gt=0, lt=1)
    kl_weight: float | None = Field(default=None, ge=0)
    route_entropy_weight: float = Field(default=0.001, ge=0)
    advantages: Literal["group", "gae"] = "group"
    discount: float = Field(default=1.0, gt=0, le=1)
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    value_weight: float = Field(default=0.5, gt=0)
    value_learning_rate: float = Field(default=1e-3, gt=0)
    validations: int = Field(default=10, ge=0)  # 0 keeps the last weights, whatever they score.
    patience: int | None = Field(default=None, ge=0)  # Validations without improvement before stopping. 0 never stops.

    @model_validator(mode="after")
    def _screening_can_disagree(self) -> Self:
        if self.screening_rollouts == 1:
            raise ValueError("one screening rollout cannot disagree with itself, so give 0, or at least 2")
        return self

    def steps_for(self, rows: int) -> int:
        return steps_for(self.epochs or 0, rows, self.batch_size or 1) if self.steps is None else self.steps


class RuntimeConfig(StrictModel):
    """Affects memory, speed and reporting alone, so a run can be resumed under other values."""

    micro_batch_tokens: int | None = Field(default=None, gt=0)
    decode_batch_size: int | None = Field(default=None, gt=0)
    decode_cache_gb: float | None = Field(default=None, ge=0)
    gradient_checkpointing: bool | None = None
    prompt_cache_gb: float | None = Field(default=None, ge=0)
    save_every_seconds: float = Field(default=120.0, ge=0)
    trackers: tuple[str, ...] = ()


class TrainConfig(StrictModel):
    model: str | None = None  # The model that these settings were written for.
    seed: int = Field(default=0, ge=0)
    tune: Method = "lora"
    lora_rank: int = Field(default=16, gt=0)
    lora_vision: bool | None = None  # Adapters on the vision tower's last blocks and the connector too.
    without: Annotated[tuple[Ablation, ...], AfterValidator(lambda names: tuple(sorted(set(names))))] = ()
    max_gradient_norm: float = Field(default=1.0, gt=0)
    gpr: GPRConfig = GPRConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    ppo: PPOConfig = PPOConfig()
    reward: RewardConfig = RewardConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @property
    def paths(self) -> tuple[SlowPath, ...]:
        both: tuple[SlowPath, ...] = ("perception", "reasoning")
        return tuple(path for path in both if path not in self.without and self.tune != "plain-lora")

    @property
    def base_tune(self) -> Tune:
        """How the base model's own weights are trained."""
        return "lora" if self.tune == "plain-lora" else self.tune

    @property
    def holds_responses(self) -> bool:
        """Only adapters do: the paper's methods learn targets, and a copy of whole layers would be large."""
        return self.base_tune == "lora"

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if self.tune == "gpr" and not self.paths:
            raise ValueError("without both slow paths there is nothing to train, unless tune is lora or full")
        if self.lora_vision and self.base_tune != "lora":
            raise ValueError("adapters on the vision tower need tune to be lora or plain-lora")
        return self

    def changed(self, **changes: Any) -> "TrainConfig":
        """A dict changes some settings of its section. None changes nothing."""
        values = self.model_dump()
        for name, change in changes.items():
            if isinstance(change, dict):
                values[name] |= {key: value for key, value in change.items() if value is not None}
            elif change is not None:
                values[name] = change
        try:
            return TrainConfig.model_validate(values)
        except ValidationError as error:
            raise UsageError(f"Fix the training settings: {first_problem(error)}.") from error

    def with_defaults(self, **sections: dict[str, object]) -> "TrainConfig":
        """Changes only the settings that are unset."""
        unset = {
            section: {name: value for name, value in values.items() if getattr(getattr(self, section), name) is None}
            for section, values in sections.items()
        }
        return self.changed(**unset)


def read_config(name: PathLike) -> TrainConfig:
    """A shipped recipe, or a TOML file."""
    path = files(__package__) / f"{name}.toml" if name in RECIPES else Path(name).expanduser()
    try:
        return TrainConfig.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise UsageError(f"Fix {path}: {first_problem(error)}.") from error
    except ValueError as error:
        raise UsageError(f"{path} is not TOML in UTF-8: {first_line(error)}.") from error
    except FileNotFoundError as error:
        raise UsageError(f"No config file at {path}. Give --config a TOML file, or {' or '.join(RECIPES)}.") from error


def _batch_size(rows: int, steps: int, least: int, most: int) -> int:
    """The largest power of two that leaves an epoch so many steps."""
    return max(least, min(most, 1 << max(rows // steps, 1).bit_length() - 1))


def _epochs(steps: int, batch_size: int, rows: int, least: float) -> float:
    """A small curriculum gets up to 4 epochs, so that it has about so many steps."""
    return round(min(4.0, max(least, steps * batch_size / max(rows, 1))), 1)


def with_defaults_for(config: TrainConfig, rows: int, hidden_size: int, held_rows: int = 0) -> TrainConfig:
    """`--tune gpr` gets the paper's PPO. The other methods get what made PPO pay in our experiment."""
    # The learning rates were chosen at a hidden size of 576. Adam's step has an effect that grows with the width.
    narrowness = min(1, 576 / hidden_size)

    def rate(tuned: float, power: float = 1) -> float:
        return two_figures(tuned * narrowness**power)

    is_paper = config.tune == "gpr"
    decoder_rates = {"gpr": (None, None), "lora": (rate(4e-4, 0.5), rate(1e-4, 0.5)), "full": (1e-5, 1e-6)}
    warm_rate, ppo_rate = decoder_rates[config.base_tune]
    # With no solutions, it learns whether to work and where to stop, in two epochs and without vision.
    holds = config.holds_responses and 10 * held_rows > rows
    warm_batch = config.warm_start.batch_size or _batch_size(rows, steps=400, least=8 if holds else 16, most=128)
    ppo_batch = config.ppo.batch_size or _batch_size(rows, steps=200, least=8 if is_paper else 16, most=512)
    epochs = config.warm_start.epochs
    if epochs is None:
        epochs = 2 if holds else _epochs(400 if is_paper else 120, warm_batch, rows, least=2)
    if config.lora_vision is None:  # Only the warm start trains them.
        config = config.changed(lora_vision=config.tune == "lora" and epochs > 0 and not holds)
    if "calibration" in config.without:
        config = config.changed(reward={"calibration_weight": 0})
    config = config.with_defaults(
        warm_start={
            "epochs": epochs,
            "gpr_epochs": epochs if is_paper else min(epochs, 1),
            "batch_size": warm_batch,
            "learning_rate": rate(1e-3),
            "decoder_learning_rate": warm_rate,
        },
        ppo={
            "batch_size": ppo_batch,
            "learning_rate": rate(3e-5),
            "controller_learning_rate": rate(3e-4),
            "decoder_learning_rate": ppo_rate,
        },
    )
    if is_paper:
        paper = {"epochs": 1, "minibatches": 2, "kl_weight": 0.02}
        off = dict.fromkeys(("screening_rollouts", "supervised_weight", "patience"), 0)
        return config.with_defaults(ppo={**paper, **off}, reward={"length_weight": 0})
    return config.with_defaults(
        ppo={
            "epochs": 0 if config.tune == "plain-lora" else _epochs(60, ppo_batch, rows, least=1),
            "minibatches": 1,
            "kl_weight": 0.02 if config.tune == "full" else 0,
            "screening_rollouts": 4,
            "supervised_weight": 1,
            "patience": 4,
        },
        reward={"length_weight": 0.2},
    )
