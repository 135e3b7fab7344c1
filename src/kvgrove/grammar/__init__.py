"""Grammars that hold a reply to a regex, a JSON schema or a tool's parameters."""
