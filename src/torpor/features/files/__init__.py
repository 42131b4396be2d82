"""A sandbox's files. `guest_files` reads, changes and watches them, and `diff` compares two moments."""
