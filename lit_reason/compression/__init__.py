"""The parts of `lit-reason compress` that are no other command's."""
