"""Drive `llm.engine` by hand: requests join a running batch, and one is cancelled on the way.

python examples/drive_engine.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys
from collections import Counter

from kvdecode import LLM, SamplingParams

arriving = ["Once upon a time", "The capital of France is", "To bake bread, first"]
params = SamplingParams(max_tokens=24, min_tokens=8)

with LLM(sys.argv[1]) as llm:
    engine = llm.engine
    prompts: dict[int, str] = {}
    tokens: Counter[int] = Counter()
    while arriving or engine.pending:
        if arriving:
            prompt = arriving.pop(0)
            prompts[engine.submit(prompt, params)] = prompt

        for delta in engine.step():
            request = delta.request_id
            tokens[request] += len(delta.token_ids)
            if delta.completion is not None:  # Each request gets one such delta, however it ends.
                print(f"{delta.finish_reason}: {prompts.pop(request)!r} {delta.completion.text!r}")
            elif "bread" in prompts[request] and tokens[request] == 4:
                engine.cancel(request)
