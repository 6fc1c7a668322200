"""The budget, the pass ratio, and the watchers of a run."""
