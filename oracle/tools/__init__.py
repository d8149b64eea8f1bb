"""What the commands other than `check` compute."""
