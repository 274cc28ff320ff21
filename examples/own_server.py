"""Embed `AsyncLLM` in a server of your own: send it a line, and it streams the continuation.

python examples/own_server.py HuggingFaceTB/SmolLM2-135M-Instruct 8001
echo "The capital of France is" | nc 127.0.0.1 8001
"""

import asyncio
import sys
from contextlib import aclosing, closing, suppress

from kvdecode import LLM, AsyncLLM, KVDecodeError


async def serve(llm: AsyncLLM, port: int) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            prompt = (await reader.readline()).decode(errors="replace").rstrip("\r\n")
            try:
                # Connections share batches. If one breaks, closing its stream frees the request.
                # The salt keeps one address from timing what another has left in the prefix cache.
                salt = writer.get_extra_info("peername")[0]
                async with aclosing(llm.stream(prompt, max_tokens=64, cache_salt=salt)) as deltas:
                    async for delta in deltas:
                        writer.write(delta.text.encode())
                        await writer.drain()
            except KVDecodeError as error:
                writer.write(f"Error: {error}".encode())

    async with await asyncio.start_server(answer, "127.0.0.1", port) as server:
        print(f"Listening on port {server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    with LLM(sys.argv[1]) as llm, suppress(KeyboardInterrupt):
        asyncio.run(serve(AsyncLLM(llm), int(sys.argv[2])))
