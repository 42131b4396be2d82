"""`python -m torpor.daemon` starts a daemon in the background, for the SDK and the command line.

Standard output gets one line of JSON, an error or `{}`, and is closed once the daemon answers.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys

from torpor import config
from torpor.errors import SetupError, TorporError


def main() -> None:
    if os.fork():
        os._exit(0)  # so that the client has no child to reap
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # it has no terminal to lose
    starter = os.fdopen(os.dup(1), "w")

    def report(outcome: dict[str, object]) -> None:
        if not starter.closed:
            try:
                with starter:
                    starter.write(json.dumps(outcome))
            except BrokenPipeError:
                pass

    try:
        log = os.open(config.home() / "daemon.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        gc.disable()  # until it serves: imports make little garbage, and looking for it slows them
        from torpor.daemon.server import run

        run(ready=lambda: report({}), in_background=True)
    except TorporError as error:
        report(error.to_json())
        sys.exit(str(error))
    except Exception as error:
        report(SetupError(f"the daemon could not start: {error!r}", code="daemon_failed").to_json())
        raise


if __name__ == "__main__":
    main()
