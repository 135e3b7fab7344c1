"""Templates: a text with slots, which the model fills for each record."""
