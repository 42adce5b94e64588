import subprocess
import sys


def test_compiling_from_python_prints_nothing():
    script = "import octavo, torch; octavo.compile(torch.nn.Linear(4, 4), (torch.ones(1, 4),))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_exported_program_needs_none_of_transformers_modelling_code():
    script = (
        "import octavo, sys, torch; example = (torch.ones(2, 4),);"
        "octavo.compile(torch.export.export(torch.nn.Linear(4, 4), example));"
        "print('transformers.modeling_utils' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "False\n", "")
