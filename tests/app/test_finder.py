"""The app as Finder starts it: with few open files, and kept out of private folders."""

import os
import resource
import subprocess
import sys

START = """
import errno, os, resource, sys
from app import main

def refuse_documents(event, arguments):
    if event == "open" and str(arguments[0]) == sys.argv[1]:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), str(arguments[0]))

class Window(main.Window):
    def start(self, files):
        print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self.workspace.noticed.connect(lambda sentence: print(sentence) or main.QApplication.exit())
        super().start(files)

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
sys.addaudithook(refuse_documents)
main.Window = Window
main.main()
"""


def test_it_raises_its_limit_and_says_how_to_reach_a_refused_folder(tmp_path, pytestconfig):
    chat = tmp_path / "Documents" / "chat.json"
    chat.parent.mkdir()
    chat.write_text('[{"role": "user", "content": "Hi"}]')
    environment = os.environ | {"CFProcessPath": "edgespec.app"}
    command = [sys.executable, "-c", START, chat]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, env=environment, text=True, timeout=60)
    limit, notice = printed.splitlines()
    assert int(limit) == min(10_240, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    assert "Documents, Desktop" in notice and "from Terminal with `edgespec app`" in notice
