"""What isolates a guest. `base` is the interface, and each subpackage implements it."""
