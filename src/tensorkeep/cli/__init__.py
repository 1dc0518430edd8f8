"""The `tensorkeep` command: argument parsing and display only.

It exits with 0 on success, 1 if the answer is no (damaged, different), 2 on any other trouble, 130 on Ctrl-C
and 141 if its output was closed.
"""

import os
import signal


def main() -> None:
    # Until a command starts there is nothing to clean up, and an import may turn KeyboardInterrupt into another error.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    from .group import group

    group(obj=lambda: signal.signal(signal.SIGINT, usual))
