"""Starting and supervising jobs. Nothing here imports MXNet."""
