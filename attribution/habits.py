"""Wrong responses that loop, ramble or never answer. Whatever else is wrong with them, they need other training."""

from ..store.database import Store


def count_habits(store: Store, run_id: str) -> dict[str, int]:
    """Of a run's failed and cut-off responses, by the names in the view `habits`. The most common comes first."""
    query = "SELECT habit, count(*) AS n FROM habits WHERE run_id = ? GROUP BY habit ORDER BY n DESC, habit"
    return {row["habit"]: row["n"] for row in store.rows(query, [run_id])}


def habits_text(habits: dict[str, int]) -> str:
    """One sentence, or none."""
    phrases = {
        "loops": "repeat themselves until the token cap",
        "rambles": "run on to the token cap without repeating",
        "no answer": "end without an answer",
    }
    counted = [f"{count:,} {phrases[habit]}" for habit, count in habits.items()]
    return f"Of the wrong responses, {', '.join(counted)} (see the view `habits`)." if counted else ""
