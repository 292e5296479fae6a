"""Training curves, as SVG images."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..training.logs import Record
from ..training.run import TrainResult

_MAX_POINTS = 200
# Middle tones on no background, so that one picture suits the light and the dark theme.
_INK, _PERCEPTION, _REASONING, _GOOD = "#78818e", "#2b83c4", "#d9730d", "#33995f"
_STYLE = {
    "font.size": 9,
    "svg.hashsalt": "gpro",  # Or ids inside the picture would differ each time.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _INK,
    "text.color": _INK,
    "savefig.transparent": True,
    "xtick.color": _INK,
    "ytick.color": _INK,
}

# A label, the records, the metric and a colour.
Line = tuple[str, Sequence[Record], str, str]


def training_curves(result: TrainResult) -> dict[str, str]:
    """A data URL for each title."""

    def slow_shares(records: Sequence[Record]) -> list[Line]:
        return [
            ("perception", records, "perception_share", _PERCEPTION),
            ("reasoning", records, "reasoning_share", _REASONING),
        ]

    warm, ppo = result.warm_start, result.ppo
    plots: Mapping[str, tuple[list[Line], bool]] = {
        "Warm start: loss per token": ([("", warm, "loss", _INK)], False),
        "Warm start: slow routes": (slow_shares(warm), True),
        "PPO: right answers": (
            [
                ("sampled rollouts", ppo, "accuracy", _INK),
                ("validation", result.validation if ppo else [], "accuracy", _GOOD),
            ],
            True,
        ),
        "PPO: slow routes": (slow_shares(ppo), True),
        "PPO: tokens per response": ([("", ppo, "length", _INK)], False),
        "PPO: KL from the warm start": ([("tokens", ppo, "token_kl", _INK), ("routes", ppo, "route_kl", _GOOD)], False),
    }
    return {title: url for title, (lines, percent) in plots.items() if (url := _plot(lines, percent))}


def _plot(lines: Sequence[Line], percent: bool) -> str | None:
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.5, 2.1), layout="constrained")
        axes = figure.subplots()
        for label, records, metric, colour in lines:
            if points := [(record["step"], record[metric]) for record in records if metric in record]:
                means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])
                axes.plot(
                    *means.T, color=colour, label=label, linewidth=1.4, marker="o" * (len(points) < 15), markersize=3
                )
        if not axes.lines:
            return None
        axes.set_ylim(0, axes.get_ylim()[1] * 1.12)
        axes.set_xlabel("step", color=_INK)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if percent:
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        if lines[0][0]:
            axes.legend(frameon=False, fontsize=8)
        figure.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}"
