"""Text to tokens and back: the tokenizer, joins and streaming."""
