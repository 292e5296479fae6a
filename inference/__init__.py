"""Asking models: the resumable ask-grade-store runner and its back ends."""
