"""The state file that `Context.save` writes."""
