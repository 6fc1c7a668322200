"""Teach reasoning models to spend fewer tokens at the same accuracy."""
