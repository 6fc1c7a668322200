"""Loading the policy, and its log-probabilities."""
