"""`terminal.py TEXT SHELL...` pastes the text into that shell, on a terminal, and presses Enter once.

It prints what the terminal showed. It fails unless the prompt comes back after a command that succeeded.
"""

import os
import pty
import re
import sys

text, *shell = sys.argv[1:]
pid, terminal = pty.fork()
if not pid:
    prompt = "ready:%?:" if shell[0].endswith("zsh") else "ready:$?:"
    os.execvpe(shell[0], shell, os.environ | {"TERM": "xterm", "PS1": prompt, "PS2": "ready:unfinished:"})


def next_prompt():
    shown = b""
    while not (prompt := re.search(rb"ready:(\w+):.*\x1b\[\?2004h|\x1b\[\?2004h.*ready:(\w+):", shown)):
        shown += os.read(terminal, 65_536)
    print(shown.decode(errors="replace"))
    return (prompt[1] or prompt[2]).decode()


next_prompt()
os.write(terminal, f"\x1b[200~{text}\x1b[201~\r".encode())
sys.exit(next_prompt() != "0")
