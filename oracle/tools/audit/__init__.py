"""`oracle audit`: what the oracle catches, measured on kernels whose faults are known."""
