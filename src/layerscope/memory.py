"""How much memory this process may use."""

import proclimits


def memory_limit() -> int:
    """In bytes: a container's limit if there is one, and else the machine's memory."""
    budget = proclimits.get_memory_budget()
    return budget.limit if budget else proclimits.get_machine_memory_bytes() or 0
