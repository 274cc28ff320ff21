"""Serves one engine to `compare`: a JSON line in for each job, a JSON line out for its result.

An engine's module has `Engine(settings)`, whose methods are the jobs.
"""

import importlib
import json
import os
import sys


def main() -> None:
    # Engines print as they please, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    module, settings = sys.argv[1:]
    engine = importlib.import_module(f"benchmarks.peers.{module}").Engine(**json.loads(settings))
    print("null", file=replies, flush=True)
    for line in sys.stdin:
        job, arguments = json.loads(line)
        print(json.dumps(getattr(engine, job)(**arguments)), file=replies, flush=True)


if __name__ == "__main__":
    main()
