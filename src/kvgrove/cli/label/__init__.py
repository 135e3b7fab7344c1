"""The commands that label a table: `fill` and `ask`."""
