"""What run folders show. Needs no model."""
