"""What the tests of `kvdecode batch` share."""

import json

SEEDED = ["--max-tokens", "6", "--temperature", "1", "--seed", "5", "--threads", "1"]


class Stop(BaseException):
    """Ends a run at once, as a kill does."""


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def records(data):
    return [json.loads(line) for line in data.decode().splitlines()]
