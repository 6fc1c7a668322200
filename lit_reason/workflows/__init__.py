"""The work of each command, as plain functions of a `Config`."""
