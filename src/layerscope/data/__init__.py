"""Sites, summaries and histories, and how they merge. This is plain NumPy data."""
