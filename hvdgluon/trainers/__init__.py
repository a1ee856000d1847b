"""The trainers. `base` has what all share."""
