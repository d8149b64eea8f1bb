"""What the ops on a paged cache share."""
