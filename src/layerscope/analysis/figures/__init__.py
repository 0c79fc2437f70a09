"""Matplotlib figures. Each function takes a history, or several by label, and returns a Figure."""
