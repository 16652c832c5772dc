"""Chats as tokens, by the tokenizer's own template."""
