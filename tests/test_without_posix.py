"""The package works with what Windows lacks taken out of Python, and on a console that is not UTF-8."""

import os
import subprocess
import sys

from fxdebug.safety.tracebacks import OWN_FOLDER
from tests.support import saved

PROGRAM = """
import importlib, os, pkgutil, signal, subprocess, sys
import psutil, torch, torch._dynamo  # they ask which system they are on, which is still this one

for name in '''chown fchmod fork forkpty getpgid getuid geteuid kill killpg link mkfifo nice register_at_fork
        sched_getaffinity setpgid setsid sysconf uname wait3 wait4 O_NOFOLLOW O_NONBLOCK'''.split():
    vars(os).pop(name, None)
for name in 'alarm pause pthread_kill pthread_sigmask setitimer SIGALRM SIGHUP SIGPIPE SIGQUIT SIGUSR1'.split():
    vars(signal).pop(name, None)
sys.modules.update(dict.fromkeys('fcntl grp pty pwd readline resource termios tty'.split()))

import fxdebug
from fxdebug import cli
from fxdebug.safety import faults

faults.strict = True
for module in pkgutil.walk_packages(fxdebug.__path__, 'fxdebug.'):
    if module.name != 'fxdebug.__main__':
        importlib.import_module(module.name)

assert cli.main(['run', '--name', '模型', '--save-tensors', 'job.py']) == 1
folder = os.environ['FXDEBUG_DIR']
assert cli.main(['show', folder]) == 0
assert cli.main(['render', os.path.join(folder, '模型.json')]) == 0
assert cli.main(['inspect', os.path.join(folder, '模型-inputs.safetensors'), '--check', 'nan']) == 0
fxdebug.last_report().show()
"""
JOB = """
import torch
model = torch.nn.Linear(4, 2)
optimiser = torch.optim.SGD(model.parameters(), 0.1)
for width in (4, 4, 5):  # 最后一个太宽
    model(torch.ones(3, width)).sum().backward()
    optimiser.step()
"""


def test_a_failure_is_reported_and_read_back(tmp_path, reports):
    (tmp_path / "program.py").write_text(PROGRAM, encoding="utf-8")
    (tmp_path / "job.py").write_text(JOB, encoding="utf-8")
    no_browser = {"BROWSER": "", "DISPLAY": "", "WAYLAND_DISPLAY": "", "SSH_CONNECTION": "yes"}
    result = subprocess.run(
        [sys.executable, "-X", "warn_default_encoding", "program.py"],
        cwd=tmp_path,
        env=os.environ | no_browser | {"PYTHONIOENCODING": "cp1252", "TMPDIR": str(tmp_path)},
        capture_output=True,
        encoding="cp1252",
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert "cannot be multiplied" in result.stdout and "the viewer is at" in result.stdout
    assert saved(reports, ".svg") == ["模型.svg"]
    assert not [line for line in result.stderr.splitlines() if "EncodingWarning" in line and OWN_FOLDER in line]
