"""`oracle bench`: checks each shape, and then times it beside its peers."""
