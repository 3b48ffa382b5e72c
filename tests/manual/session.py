"""Follows a page as its reader would, with a folder, a Python prompt and terminals."""

import doctest
import io
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from feedline import Loader
from tests.manual.pages import name_of
from tests.support import wait_until
from tests.support.servers import ServerProcess

_INSTALLS = "pip install ", "make "
_STAYS = "# leave it running"
_LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Session(ExitStack):
    """Runs blocks in the working directory, and holds each to the output that the page shows.

    A block with a title is saved under it. Python blocks share their names. Shell blocks run, but
    for those that install. The server's default ports are replaced with free ones.
    """

    def __init__(self):
        super().__init__()
        self.names = {"__name__": "__main__"}
        self.server = ServerProcess(Path.cwd())
        self.program, self.program_log = None, Path("program.log")
        """The last command that was left running, other than the server, and its output."""
        self._env = os.environ | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "FEEDLINE_URL": self.server.url,
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def __exit__(self, *exception):
        for value in self.names.values():
            if isinstance(value, Loader):
                self.callback(value.close)
        return super().__exit__(*exception)

    def run(self, blocks):
        """Run blocks in order, and return what the last one printed."""
        assert blocks
        for block in blocks:
            printed = self._run(block, self._on_free_ports(block.code))
            assert _shows(block, printed), (
                f"{name_of(block.page)}:{block.line} printed something else:\n{printed}"
            )
        return printed

    def _run(self, block, code):
        if block.file:
            Path(block.file).write_text(code)
        elif block.language == "python":
            return self._python("\n" * block.line + code, block.page)
        elif block.language == "sh" and not code.startswith(_INSTALLS):
            return self._shell(block, code)
        return ""

    def _python(self, code, page):
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, page, "exec"), self.names)
        return printed.getvalue()

    def _shell(self, block, code):
        words = shlex.split(code, comments=True)
        if words[:2] == ["feedline", "serve"]:
            self.server.arguments = words[2:]
            self.enter_context(self.server)
            return self.server.log.read_text()
        if _STAYS in code:
            self._start(words)
            wait_until(lambda: _shows(block, self.program_output()), f"the output of {words}", 90)
            return self.program_output()
        return subprocess.check_output(["sh", "-ec", code], env=self._env, text=True)

    def _start(self, words):
        with self.program_log.open("w") as log:
            self.program = self.enter_context(subprocess.Popen(words, env=self._env, stdout=log))
        self.callback(self.program.kill)

    def program_output(self):
        """What the program that was left running has printed so far."""
        assert self.program.poll() is None, self.program_log.read_text()
        return self.program_log.read_text()

    def _on_free_ports(self, code):
        rest = self.server.url.removeprefix("http://")
        return code.replace("localhost:7470", self.server.address).replace("localhost:7471", rest)


def _shows(block, printed):
    """Whether the page's output is what was printed. `...` stands for any text."""
    return not block.output or doctest.OutputChecker().check_output(block.output, printed, _LOOSELY)
