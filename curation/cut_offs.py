"""What to do about responses that hit the token cap: a higher cap helps a long one, but not one that loops."""

from ..store.database import Store
from ..store.runs import Run
from ..store.summaries import RunSummary

_LOOPING = "SELECT coalesce(avg((habit = 'loops')::INTEGER), 0) AS share FROM habits WHERE run_id = ? AND cut_off"


def cut_off_advice(store: Store, run: Run, summary: RunSummary) -> str:
    share = store.rows(_LOOPING, [run.run_id])[0]["share"]
    counted = f"{summary.cut_off} of {summary.answered} responses hit the cap of {run.ask.max_new_tokens} tokens"
    if share > 0.5:
        advice = (
            f"About {share:.0%} of them repeat themselves, so a higher cap will not help those. Try another --prompt."
        )
    elif share >= 0.1:
        advice = f"Raise --max-new-tokens. That will not help the {share:.0%} of them that repeat themselves."
    else:
        advice = "Raise --max-new-tokens."
    return f"{counted} before answering. {advice}"
