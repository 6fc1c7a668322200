"""Episodes: the model calls tools, turn after turn, until it answers."""
