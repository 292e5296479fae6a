"""What to do about responses that hit the token cap: a higher cap helps a long one, but not one that loops."""

from ..store.database import Store
from ..store.runs import Run
from ..store.summaries import RunSummary

_WINDOW = 16  # Characters.
_SAMPLE = """
SELECT coalesce(reasoning, '') || response AS text FROM responses
SEMI JOIN (SELECT input_id FROM results WHERE run_id = $run_id AND result = 'cut off' ORDER BY 1 LIMIT 200)
    USING (input_id)
WHERE run_id = $run_id AND rollout = 0
"""


def is_looping(response: str) -> bool:
    """Whether the second half of the text mostly says again what it has said."""
    windows = [response[start : start + _WINDOW] for start in range(len(response) - _WINDOW)]
    half = len(windows) // 2
    return half >= _WINDOW and 4 * len(set(windows[half:]) - set(windows[:half])) < half


def cut_off_advice(store: Store, run: Run, summary: RunSummary) -> str:
    loops = [is_looping(row["text"]) for row in store.rows(_SAMPLE, {"run_id": run.run_id})]
    share = sum(loops) / max(1, len(loops))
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
