"""Asking a model why the student failed: request by request, through the Batch API, or in this process."""
