"""A line for each model type, and then the counts."""

import collections

import transformers

from .verdicts import MEANINGS


def sweep(model_types, judge):
    """Returns the exit status."""
    counts = collections.Counter()
    for model_type in model_types:
        kind, detail = judge(model_type)
        counts[kind] += 1
        print(f"{kind:<10} {model_type:<36} {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, {len(model_types)} model types")
    for kind, meaning in MEANINGS.items():
        print(f"{counts[kind]:>5} {kind:<10} {meaning}")
    return int(counts["wrong"] + counts["crashed"] > 0)
