"""What speculation gains and costs: `python -m benchmarks.speculation`.

Plain and speculative decoding take turns on the same requests, and must give the same tokens.
Each figure is the median of the ratios of those pairs.
"""

import argparse
import random
from statistics import median

from kvdecode import LLM

PASSAGE = (
    "The harbour town woke slowly that winter. Fishing boats stayed tied to the quay until the "
    "fog had lifted, and the baker left her door open so that the smell of bread reached the "
    "school. Nobody remembered who had first painted the lighthouse green, but every spring "
    "three volunteers carried ladders along the sea wall and painted it again."
)


def ask(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


WORK = {
    "quoting": (f"Text: {PASSAGE}\n\nThe same text again: The harbour", {"max_tokens": 64}),
    "prose": (ask("Explain why the sky is blue."), {"max_tokens": 96}),
    "sampled": (ask("Tell me a story."), {"max_tokens": 96, "temperature": 0.7, "seed": 1}),
    # Lookups often find a draft here, and a draft model knows nothing of it: none comes true.
    "unmatched": (ask("Say it again and again and again."), {"max_tokens": 96}),
}


def scramble(ids: list[int], logits) -> None:
    """Force a sequence in which pairs of tokens recur, but never with the same successor."""
    tried = {c for a, b, c in zip(ids, ids[1:], ids[2:], strict=False) if [a, b] == ids[-2:]}
    left = sorted(set(range(1000, 1008)) - tried)
    logits[random.Random(len(ids)).choice(left)] = 1e9


def pair(plain: LLM, fast: LLM, work: str, flip: bool) -> tuple[float, float]:
    """The gain on the whole request, and on its decoding alone."""
    prompt, settings = WORK[work]
    processor = scramble if work == "unmatched" else None
    done = {
        llm: llm.generate(prompt, ignore_eos=True, logits_processor=processor, **settings)
        for llm in ((fast, plain) if flip else (plain, fast))
    }
    if done[plain].token_ids != done[fast].token_ids:
        raise SystemExit(f"Speculation changed the tokens of {work!r}.")
    return (
        done[plain].total_time / done[fast].total_time,
        done[fast].tokens_per_second / done[plain].tokens_per_second,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    args = parser.parse_args()

    options = {"precision": args.precision, "prefix_cache": False, "max_length": 1024}
    plain = LLM(args.model, **options)
    fast = LLM(args.model, speculate=args.speculate, **options)
    for llm in (plain, fast):
        llm.score(PASSAGE)
    for work in args.work:
        before = fast.stats()
        pairs = [pair(plain, fast, work, bool(i % 2)) for i in range(args.rounds)]
        whole, decoding = zip(*pairs, strict=True)
        after = fast.stats()
        print(
            f"{work:10} request {median(whole):.2f}x ({min(whole):.2f} to {max(whole):.2f}), "
            f"decoding {median(decoding):.2f}x, "
            f"accepted {after.accepted_tokens - before.accepted_tokens} "
            f"of {after.drafted_tokens - before.drafted_tokens}"
        )


if __name__ == "__main__":
    main()
