"""The matrix of what must have passed, the evidence for each row, and a workflow to gather it."""
