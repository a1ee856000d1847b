"""MXNet's arrays and parameters: the flat layout, the kernel, and all private attributes."""
