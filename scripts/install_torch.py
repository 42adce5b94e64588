"""Installs PyTorch's CPU build into this Python's environment, if its index answers within three seconds.

On Linux, PyPI's torch brings several gigabytes of CUDA, which Octavo never uses. Run this first, and pip then finds
torch installed. If the index cannot be reached it only says so, and pip takes torch from wherever it usually does.
"""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

INDEX = os.environ.get("TORCH_INDEX_URL", "https://download.pytorch.org/whl/cpu")
CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
_SECONDS = 3


def index_answers() -> bool:
    """Asks in another process, since a socket's timeout covers neither a name's lookup nor all of its addresses."""
    ask = [sys.executable, "-c", "import sys, urllib.request; urllib.request.urlopen(sys.argv[1])", f"{INDEX}/torch/"]
    try:
        return subprocess.run(ask, capture_output=True, timeout=_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def main() -> None:
    if sys.platform != "linux" or any(metadata.distributions(name="torch")):
        return  # elsewhere, PyPI's build is for the CPU
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--index-url", INDEX, "-c", str(CONSTRAINTS)]
    if not index_answers() or subprocess.run([*install, *sys.argv[1:], "torch"]).returncode:
        print(f"No torch from {INDEX}, so pip will use its own index, whose build may bring CUDA.", file=sys.stderr)


if __name__ == "__main__":
    main()
