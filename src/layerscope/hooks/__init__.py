"""Where tensors come from. Hooks hand them to a Listener, and know nothing of rows."""
