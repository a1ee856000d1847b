"""What follows a step's headers. The same code runs in step(), or in a thread behind holds."""
