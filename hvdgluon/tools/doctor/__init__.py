"""What works on this host, and the cure for what does not. Only child processes import MXNet."""
