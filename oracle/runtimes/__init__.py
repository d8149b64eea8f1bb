"""What a framework needs in order to run: interpreters, their repairs, and released engines."""
