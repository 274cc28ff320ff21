"""One module for each engine. Each runs in a process, and an environment, of its own.

A peer's `convert(source, precision, folder)` writes a model in its format. An `Engine` decodes
greedily, never stops early, and has those of these jobs that its rows need:

generate(prompts, tokens)       Seconds until each prompt has one token, and until it has `tokens`.
resume(prompt, tokens)          The same for one prompt, whose KV may be kept from the last call.
serve(system, prompts, tokens)  Seconds to answer each prompt behind `system`, with its own count of
                                tokens, in the engine's fastest way. `system` is new each time.
serve_batched(...)              The same by batching, where `serve` does not batch.
logits(ids, path)               Save the logits after each token, as decoding computes them.
"""
