"""Evaluates a model behind another server."""
