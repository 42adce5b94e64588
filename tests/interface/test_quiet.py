import subprocess
import sys


def test_compiling_from_python_prints_nothing():
    script = "import octavo, torch; octavo.compile(torch.nn.Linear(4, 4), (torch.ones(1, 4),))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
