"""`oracle bisect`: the release or the commit in which a saved case began or ceased to fail."""
