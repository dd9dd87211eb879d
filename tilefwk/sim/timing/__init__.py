"""The timing model: the same walk as a run, without data."""
