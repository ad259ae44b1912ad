"""Attention beside its peers."""
