"""Private writes: a script changes files as it likes, and the user's stay as they are."""
