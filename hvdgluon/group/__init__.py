"""What the ranks do together, built on a backend's sums."""
