"""What `python -m warpmax` reports."""
