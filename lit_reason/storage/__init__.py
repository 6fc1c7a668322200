"""What a run writes: its folder, its metrics and its checkpoints."""
