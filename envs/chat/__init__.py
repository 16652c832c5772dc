"""Chats, wherever they come from: one reader, and calls and results as text."""
