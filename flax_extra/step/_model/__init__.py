"""Calls a user's model: its mode, its keys and collections, and what would be lost on the way."""
