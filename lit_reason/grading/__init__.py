"""The prompt, the answers in a reply, and whether they are right. Imports no torch."""
