"""From a History to findings: one file for each family of faults."""
