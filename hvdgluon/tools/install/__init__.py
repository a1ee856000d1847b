"""What `hvdgluon setup` does to an environment. MXNet is imported only in subprocesses."""
