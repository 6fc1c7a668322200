"""Taking a run up again: its folder, its checkpoint, what made it, and what a change outdates."""
