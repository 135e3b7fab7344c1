"""The thinking, content and tool calls of a reply: how a model writes them, and reading them."""
