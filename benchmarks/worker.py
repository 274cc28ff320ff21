"""Serves one module of `peers`: a JSON line in for each job, and a JSON line out for its result.

The job "load" makes the module's `Engine`, whose methods are the later jobs.
"""

import importlib
import json
import os
import sys


def main() -> None:
    # Engines print as they please, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    target = importlib.import_module(f"benchmarks.peers.{sys.argv[1]}")
    for line in sys.stdin:
        job, arguments = json.loads(line)
        if job == "load":
            target, result = target.Engine(**arguments), target.VERSION
        else:
            result = getattr(target, job)(**arguments)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main()
