"""Text to tokens and back: the tokenizer, joins, chat templates and streaming."""
