"""Child processes, atomic writes, installed packages and progress."""
