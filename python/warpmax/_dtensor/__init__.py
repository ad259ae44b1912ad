"""Calls on DTensors. Imported at the first one, because DTensor is slow to load."""
