"""The registered ops: their options, the way to call them, and their rules under transforms."""
