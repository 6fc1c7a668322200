"""The stages of `compress`, in `measuring`, `training`, `choosing` and `judging`. They share a `Job`."""
