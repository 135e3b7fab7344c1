"""Chats: from messages to a prompt, and from a reply to thinking, content and tool calls."""
