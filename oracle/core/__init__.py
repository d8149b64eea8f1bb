"""What all ops share. Importing the package itself, or `results`, imports no torch."""
