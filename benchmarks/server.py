"""What HTTP costs: `python -m benchmarks.server`.

Concurrent clients stream chats from `kvdecode serve`, and the library runs the same chats as one
batch. The two take turns. The clients share the model's cores, so while they are timed they only
read their sockets.
"""

import argparse
import json
import re
import selectors
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

import numpy as np

from kvdecode import LLM

Chat = list[dict[str, str]]


class Client:
    def __init__(self, port: int, chat: Chat, settings: dict[str, object]) -> None:
        body = json.dumps({"messages": chat, "stream": True} | settings).encode()
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        self.reads: list[tuple[float, bytes]] = []
        self.sent = perf_counter()
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)

    def pieces(self) -> Iterator[tuple[float, str]]:
        """Each piece of the answer's text, with the time at which it came."""
        rest = b""
        for time, data in self.reads:
            *events, rest = (rest + data).split(b"\n\n")
            for event in events:
                value = re.search(rb"data: ({.*)", event)
                if value and (text := json.loads(value[1])["choices"][0]["delta"].get("content")):
                    yield time, text


def stream_all(port: int, chats: list[Chat], settings: dict[str, object]) -> list[Client]:
    clients = [Client(port, chat, settings) for chat in chats]
    with selectors.DefaultSelector() as selector:
        for client in clients:
            selector.register(client.socket, selectors.EVENT_READ, client.reads)
        while selector.get_map():
            for key, _ in selector.select():
                if data := key.fileobj.recv(1 << 16):
                    key.data.append((perf_counter(), data))
                else:
                    selector.unregister(key.fileobj).fileobj.close()
    return clients


@contextmanager
def serving(*arguments: str) -> Iterator[int]:
    command = [sys.executable, "-m", "kvdecode", "serve", "--port=0", *arguments]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log) as process,
    ):
        try:
            while not (found := re.search(r"Serving on .*:(\d+)\n", Path(log.name).read_text())):
                if process.poll() is not None:
                    raise SystemExit(Path(log.name).read_text())
                sleep(0.1)
            yield int(found[1])
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    llm = LLM(args.model, precision=args.precision, speculate=None)
    settings = {"max_tokens": args.tokens, "min_tokens": args.tokens, "temperature": 0}
    library, server, firsts, gaps, paces = [], [], [], [], []
    with serving(args.model, f"--precision={args.precision}") as port:
        for turn in range(1 + args.rounds):
            chats = [
                [{"role": "user", "content": f"Write chapter {turn}.{i} of a long sea story."}]
                for i in range(args.clients)
            ]
            start = perf_counter()
            completions = llm.generate_batch(chats, **settings)
            middle = perf_counter()
            clients = stream_all(port, chats, settings)
            end = perf_counter()
            if not turn:  # It warms both up.
                continue
            library.append(args.clients * args.tokens / (middle - start))
            server.append(args.clients * args.tokens / (end - middle))
            for client, completion in zip(clients, completions, strict=True):
                pieces = list(client.pieces())
                if llm.stats().device == "cpu" and "".join(t for _, t in pieces) != completion.text:
                    raise SystemExit(f"The server's answer is not the library's: {client.reads}")
                firsts.append(pieces[0][0] - client.sent)
                gaps += np.diff([time for time, _ in pieces]).tolist()
                paces.append((pieces[-1][0] - pieces[0][0]) / max(args.tokens - 1, 1))

    shares = [100 * ours / best for ours, best in zip(server, library, strict=True)]
    for name, values in (
        ("library (tokens/s)", library),
        ("server (tokens/s)", server),
        ("server over library (%)", shares),
    ):
        print(f"{name:26} {median(values):7.1f} ({min(values):.1f} to {max(values):.1f})")
    for name, seconds in (
        ("first token (ms)", firsts),
        ("between chunks (ms)", gaps),
        ("a stream's token (ms)", paces),
    ):
        p50, p99 = 1000 * np.percentile(seconds, [50, 99])
        print(f"{name:26} p50 {p50:.1f}, p99 {p99:.1f}")
    streams = args.clients * args.rounds
    print(f"{'tokens a chunk':26} {streams * args.tokens / (len(gaps) + streams):7.1f}")


if __name__ == "__main__":
    main()
