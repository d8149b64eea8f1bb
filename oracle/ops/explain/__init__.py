"""The mistakes and the explanations of the ops that are one file each."""
