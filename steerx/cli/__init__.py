"""The command line. A command checks its arguments and files first, and imports torch only then."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence

from steerx.cli import console
from steerx.cli.parser import parse


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    console.escape_unprintable()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where, **more: console.warn(message)
            options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return 141
    except Exception as error:
        if options.traceback:
            raise
        print("steerx: error:", console.explain(error), file=sys.stderr)  # on any rank: it may be alone
        return 1
    return 0
