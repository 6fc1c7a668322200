"""Turning prompts into rollouts."""
