"""Training in which workers do not wait for each other."""
