"""Labelling each failure's cause, by a teacher model or by experiment."""
