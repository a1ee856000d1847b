"""Training in which all ranks take each step together. Start reading at `step`."""
