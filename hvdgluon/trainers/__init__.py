"""The trainers, over one shared step."""
