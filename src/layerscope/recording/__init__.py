"""From a model to a History: sites, hooks, device buffers and the Monitor."""
