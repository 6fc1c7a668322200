"""Answering questions that have no gold, N to a prompt."""
