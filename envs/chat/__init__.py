"""Chats, wherever they come from: one reader, and the spelling of calls as text."""
