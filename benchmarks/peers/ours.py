"""kvdecode, through its public interface."""

import time
from typing import Any

from kvdecode import LLM


class Engine:
    def __init__(self, model: str, **arguments: Any) -> None:
        self.llm = LLM(model, prefix_cache=False, **arguments)

    def generate(self, prompts: list[list[int]], tokens: int) -> tuple[float, float]:
        """Seconds until every prompt has its first token, and until each has `tokens`."""
        start = time.perf_counter()
        done = self.llm.generate_batch(prompts, max_tokens=tokens, temperature=0, ignore_eos=True)
        total = time.perf_counter() - start
        return total - min(c.total_time - c.time_to_first_token for c in done), total
