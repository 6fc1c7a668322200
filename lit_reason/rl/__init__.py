"""Rewards, advantages, micro-batches and losses."""
