"""Runs cases of each target, and prints each kind of finding once, with the arguments that repeat it."""

import argparse
import faulthandler
import logging
import os
import random
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import octavo
from fuzz.targets import TARGETS
from octavo.support import system

# A case is told that the machine has this much, and must keep the process within the caps.
MEMORY, MOST_GROWTH, MOST_SECONDS = 128 << 20, 1500 << 20, 120


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_case(name, seed):
    """Whether it gave a result."""
    before = peak_memory()
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            TARGETS[name](random.Random(f"{name} {seed}"), Path(folder))
        return True
    except octavo.OctavoError:
        return False
    finally:
        faulthandler.cancel_dump_traceback_later()
        assert peak_memory() - before < MOST_GROWTH, "it took too much memory"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=f"from: {', '.join(TARGETS)}")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--cases", type=int, default=1000, help="for each target")
    parser.add_argument(
        "--verbose", action="store_true", help="name each case before it runs, to find one that crashes"
    )
    arguments, seen = parser.parse_args(), set()
    system.memory_bytes = lambda: MEMORY
    os.environ.pop("NEURAL_ENGINE_PYTHON", None)
    warnings.simplefilter("ignore")
    logging.disable()
    faulthandler.enable()
    for name in arguments.targets:
        results = findings = 0
        for seed in range(arguments.first, arguments.first + arguments.cases):
            if arguments.verbose:
                print(name, seed, file=sys.stderr, flush=True)
            try:
                results += run_case(name, seed)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # a panic in a Rust library is no Exception
                findings += 1
                kind = type(error), *(frame.lineno for frame in traceback.extract_tb(error.__traceback__)[-2:])
                if kind not in seen:
                    seen.add(kind)
                    print(f"{name} --first {seed} --cases 1\n{traceback.format_exc(-4)}", flush=True)
        print(
            f"{name}: {results} results, {arguments.cases - results - findings} refusals, {findings} findings",
            flush=True,
        )
    sys.exit(bool(seen))


main()
