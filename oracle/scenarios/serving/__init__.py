"""Plays a serving engine against a cache write and an attention that share one pool."""
