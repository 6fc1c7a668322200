"""Problems: reading, generating and grouping them."""
