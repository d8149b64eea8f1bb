"""`oracle check --watch`: checks again whatever a save has changed. No torch."""
