"""Context parallelism on real processes, joined by torch.distributed on loopback."""
