"""The stand-ins for sentence-transformers. Parts: application, start, encode, families."""

from __future__ import annotations

from benchmarks.models import setup_from_arguments
from benchmarks.results import machine
from benchmarks.search.application import race_application, time_starts
from benchmarks.search.encoding import race_encoders
from benchmarks.search.families import race_families


def main() -> None:
    setup = setup_from_arguments(__doc__)
    print(f"{machine(setup)}\n", flush=True)
    parts = {"application": race_application, "start": time_starts, "encode": race_encoders, "families": race_families}
    for part, measure in parts.items():
        if setup.wants(part):
            measure(setup)


if __name__ == "__main__":
    main()
