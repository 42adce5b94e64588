"""Models behind the HTTP server, and over a large file. Parts: server, mixed, overload, job."""

from __future__ import annotations

from benchmarks.jobs import measure_jobs
from benchmarks.models import cpu_description, setup_from_arguments
from benchmarks.serving.measure import mixed_lengths, overload, race_servers


def main() -> None:
    setup = setup_from_arguments(__doc__)
    print(f"{cpu_description()}, {setup.threads} threads\n")
    parts = {"server": race_servers, "mixed": mixed_lengths, "overload": overload, "job": measure_jobs}
    for part, measure in parts.items():
        if setup.wants(part):
            measure(setup)


if __name__ == "__main__":
    main()
