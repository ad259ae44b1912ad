"""Runs the long checks on a GPU, with the warpmax that Python imports. It builds nothing.

cases       seeded random cases against the reference, with guard bands
soak        hundreds of repeats of large calls, over every kernel and loop
delays      the soak on the instrumented build, which delays roles and loads at random
sanitizers  compute-sanitizer's tools over every kernel
stress      huge tensors, threads, graphs, corrupt offsets and running out of memory
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parent
PARTS = ["cases", "soak", "delays", "sanitizers", "stress"]
TOOLS = ["memcheck", "initcheck", "synccheck"]
# Those that reach Hopper's backward kernel, and those for memcheck alone.
HOPPER_GROUPS = ["crowded", "attention", "short", "masks", "cache"]
CORRUPT_GROUPS = ["corrupt-cache", "corrupt"]
GROUPS = [*HOPPER_GROUPS, *CORRUPT_GROUPS, "attention-sm80", "wide", "merge", "tangents"]
GROUPS += ["softmax-fp16", "softmax-bf16", "softmax-family"]
SOAK_GROUPS = ["race", *(f"attention-{kind}" for kind in ("bf16", "fp16", "sm80", "short", "wide"))]
SOAK_GROUPS += [f"attention-{kind}" for kind in ("side-by-side", "masks", "merge")]
SOAK_GROUPS += ["attention-cache", "attention-cache-others", "attention-tangents"]
SOAK_GROUPS += [
    f"softmax-{kind}" for kind in ("bf16", "fp16", "wide", "family-half", "family-wide")
]
RACE_REPEATS = 10_000
STRESS_TESTS = ["large_tensors", "every_kernel", "concurrency", "corrupt_offsets", "out_of_memory"]


def run(title, command, limit, package=None, **environment):
    """Prints the output in one piece, as other commands run beside it. True if it passed."""
    started = time.monotonic()
    path = os.pathsep.join(map(str, filter(None, [package, TESTS.parent / "support", *sys.path])))
    # Not a pipe, which a process that outlives the limit would keep open.
    with tempfile.TemporaryFile("w+") as log:
        # timeout ends the command's children too: a kernel that hangs must not keep the GPU.
        finished = subprocess.run(
            ["timeout", "--signal=INT", "--kill-after=5", str(limit), *map(str, command)],
            env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": path, **environment},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            check=False,
        )
        log.seek(0)
        output = log.read()
    verdict = {0: "passed", 124: "TIMED OUT"}.get(finished.returncode, "FAILED")
    seconds = time.monotonic() - started
    output = re.sub(r"(?m)^\.+ +\[ *\d+%\]\n", "", output)  # pytest's lines of dots
    sys.stdout.write(f"==> {title}: {verdict} in {seconds:.0f} s\n{output}")
    sys.stdout.flush()
    return finished.returncode == 0


def pytest_command(device, workers, *arguments):
    marks = "cuda" if device == "cuda" else "not cuda"
    # After a fault on the GPU, all of that worker's later tests would fail too.
    options = ["-q", "-rfEsx", "--tb=short", "--maxfail=25", "-m", marks, "-n", workers]
    return [sys.executable, "-m", "pytest", *options, *arguments]


def cases(options):
    files = ["test_random_cases.py", "test_random_family_cases.py", "test_random_cache_cases.py"]
    tests = [f"{TESTS / file}::test_seeded_case" for file in files]
    command = pytest_command(options.device, options.jobs, *tests)
    return run(f"seeds {options.seeds}", command, options.limit, WARPMAX_SEEDS=options.seeds)


def soak(options, package=None):
    def one(group):
        repeats = RACE_REPEATS if group == "race" and not package else options.repeats
        command = [sys.executable, TESTS / "soak.py", options.device, repeats, group]
        return run(f"soak {group}{' with delays' * bool(package)}", command, options.limit, package)

    # A process holds up to 8 GiB for its reference.
    with ThreadPoolExecutor(options.jobs) as pool:
        return all(list(pool.map(one, options.soak_groups)))


def delays(options):
    test = f"{TESTS / 'test_every_kernel.py'}::test_every_loop_runs"
    with ThreadPoolExecutor(1) as pool:
        command = pytest_command(options.device, 2, test)
        loops = pool.submit(run, "every loop", command, options.limit, options.instrumented)
        return soak(options, options.instrumented) & loops.result()


def sanitize(tool, group, limit):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1, "--print-limit", 3]
    command += ["--show-backtrace", "device"]
    if tool == "memcheck":  # PyTorch probes with calls that fail, and a failure of ours raises
        command += ["--padding", 256, "--report-api-errors", "no"]
    if tool == "synccheck":  # which fails on any kernel of several clusters of 16 blocks
        command += ["--kernel-name-exclude", "kns=column_"]
    if tool != "initcheck":  # which has to see what PyTorch's kernels write
        command += ["--kernel-name", "kns=warpmax"]
    elif group in HOPPER_GROUPS:
        # initcheck does not see TMA's stores, so it would report all that follows from dQ's
        # accumulator. "attention-sm80" checks the kernel that reads those.
        command += ["--kernel-name-exclude", "kns=convert_dq"]
        command += ["--check-api-memory-access", "no"]
        if group == "crowded":  # where the main kernel has time to read them; see "attention"
            command += ["--kernel-name-exclude", "kns=sm908backward"]
    command += [sys.executable, TESTS / "every_kernel.py", "cuda", group]
    # Each tensor is then an allocation of its own, with its true size and no earlier contents.
    return run(f"{tool} {group}", command, limit, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def sanitizers(options):
    runs = [
        (tool, group)
        for group in options.groups
        for tool in options.tools
        if group not in CORRUPT_GROUPS or tool == "memcheck"
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = [pool.submit(sanitize, *pair, options.limit) for pair in runs]
    return all(verdict.result() for verdict in verdicts)


def stress(options):
    files = [TESTS / f"test_{name}.py" for name in STRESS_TESTS]
    # By file, so that one huge tensor is on the GPU at a time.
    command = pytest_command(options.device, min(options.jobs, len(files)), "--dist=loadfile")
    return run("stress", [*command, *files], options.limit)


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all of them if none is named")
    parser.add_argument("--seeds", default="0:10000", help="FIRST:END, or one seed")
    parser.add_argument("--repeats", type=int, default=200, help="of each call in the soak")
    parser.add_argument("--soak-groups", nargs="+", default=SOAK_GROUPS, choices=SOAK_GROUPS)
    parser.add_argument(
        "--instrumented",
        type=lambda path: Path(path).resolve(),
        default=TESTS.parents[1] / "build" / "instrumented" / "python",
        help="the folder that holds that build's package",
    )
    parser.add_argument("--tools", nargs="+", default=TOOLS, choices=TOOLS)
    parser.add_argument("--groups", nargs="+", default=GROUPS, choices=GROUPS)
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--limit", type=int, default=3600, help="seconds for each command")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    options = parser.parse_args()

    options.parts = options.parts or PARTS
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"got {', '.join(sorted(unknown))}; the parts are {', '.join(PARTS)}")
    if "delays" in options.parts and not any(options.instrumented.glob("warpmax/_C.*")):
        parser.error(f"delays needs a build in {options.instrumented}; run `make instrumented`")
    if "sanitizers" in options.parts and (
        options.device != "cuda" or not shutil.which("compute-sanitizer")
    ):
        parser.error("sanitizers needs a GPU, and compute-sanitizer on the PATH")
    return options


def main():
    options = parse_options()
    if options.device == "cuda":  # or every test would be skipped, and the run would pass
        probe = "import torch, warpmax; warpmax.softmax(torch.zeros(1, device='cuda'))"
        if not run("warpmax on the GPU", [sys.executable, "-c", probe], options.limit):
            sys.exit("These checks need a GPU and a CUDA build; --device cpu runs some without.")
    parts = {
        "cases": cases,
        "soak": soak,
        "delays": delays,
        "sanitizers": sanitizers,
        "stress": stress,
    }
    failed = [name for name in options.parts if not parts[name](options)]
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")
    print(f"Passed: {', '.join(options.parts)}")


if __name__ == "__main__":
    main()
