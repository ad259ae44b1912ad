"""Apex's module of this name, on warpmax's kernels. An installed Apex wins until `patch()`."""

from warpmax import raw as _raw

forward = _raw.scaled_softmax_forward
backward = _raw.scaled_softmax_backward
