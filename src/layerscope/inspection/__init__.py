"""Looking inside one pass: event hooks, captured calls, and which module feeds which."""
