"""What the commands do, apart from launching."""
