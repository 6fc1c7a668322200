"""The ways to make training samples: RL, SFT on stored replies, and distillation. A run takes them in turn."""
