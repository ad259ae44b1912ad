"""Holds every model type of transformers, built small, on warpmax against "eager".

    python tests/huggingface/sweep_transformers.py [model_type ...]

Prints a line for each type and then the counts. Exits with 1 if any is wrong or crashes.
"""

import argparse
import multiprocessing
import os
import resource
import sys

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations would download a backbone

import torch
import transformers
from transformers_sweep.report import sweep
from transformers_sweep.verdicts import Verdict, judge

import warpmax

MOST_BYTES, MOST_SECONDS = 8 << 30, 120


def judge_in_a_child(model_type):
    """A default size that was missed must not take the machine's memory, or the sweep's time."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        sender.send(judge(model_type))

    child = context.Process(target=work)
    child.start()
    sender.close()
    try:
        if receiver.poll(MOST_SECONDS):
            return receiver.recv()
        return Verdict("unbuilt", f"took over {MOST_SECONDS} s")
    except EOFError:
        return Verdict("crashed", "the process died")
    finally:
        child.kill()
        child.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "model_types", nargs="*", default=sorted(transformers.CONFIG_MAPPING.keys())
    )
    model_types = parser.parse_args().model_types
    if unknown := set(model_types) - set(transformers.CONFIG_MAPPING.keys()):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warpmax.transformers.register()
    judge("bert")  # what this imports, the children need not
    return sweep(model_types, judge_in_a_child)


if __name__ == "__main__":
    sys.exit(main())
