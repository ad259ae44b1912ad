"""Softmax beside its peers."""
