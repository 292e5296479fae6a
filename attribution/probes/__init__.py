"""Attribution by experiment: finding out whether the student can read what a question depends on.

`labelling.py` chooses each failure's experiment, and each `by_*.py` holds one kind.
"""
