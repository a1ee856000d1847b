"""A step that returns at once: a thread sums and updates while the script goes on."""
