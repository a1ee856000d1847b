"""Every use of a private MXNet attribute, each with its reason."""
