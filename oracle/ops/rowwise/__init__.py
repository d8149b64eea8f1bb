"""What the ops that treat each token alone have in common. It is no op itself."""
