"""Logs of requests and responses, which have no golds."""
