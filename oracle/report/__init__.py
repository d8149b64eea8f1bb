"""Reports for people and for programs. It knows the report's types and nothing else."""
