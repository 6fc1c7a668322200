"""Evaluating an `LLM` on sets of problems, with every row saved as it ends."""
