"""The parts of the decode loop, whose front is `generation.py`."""
