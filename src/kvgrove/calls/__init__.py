"""What an engine's methods do: contexts, replies, scores, logits and explanations."""
