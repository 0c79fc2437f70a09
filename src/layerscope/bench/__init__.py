"""What does watching cost? Workloads, rivals and a fair way to time them."""
