"""The work inside a step and an evaluation, for the module to call in order."""
