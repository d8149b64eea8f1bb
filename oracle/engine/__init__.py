"""Plans cases, runs them in workers and shrinks the failures. It names no op and no target."""
