"""What speculation gains and costs: `python -m benchmarks.speculation`.

Plain and speculative decoding take turns on the same requests, and must give the same tokens.
Each figure is the median of the ratios of those pairs. The int4 copy is made first, so "auto" is
measured as it runs once it has that.
"""

import argparse
import random
from contextlib import suppress
from statistics import median
from time import perf_counter

from kvdecode import LLM, ModelError

PASSAGE = (
    "The harbour town woke slowly that winter. Fishing boats stayed tied to the quay until the "
    "fog had lifted, and the baker left her door open so that the smell of bread reached the "
    "school. Nobody remembered who had first painted the lighthouse green, but every spring "
    "three volunteers carried ladders along the sea wall and painted it again."
)
QUESTIONS = [
    "Explain why the sky is blue.",
    "How do vaccines work?",
    "Tell me a story about a lighthouse keeper.",
    "Why did the Roman Empire fall?",
    "What should I know before adopting a dog?",
    "Describe how bread is made.",
    "What causes inflation?",
    "Write a letter to a friend who has moved abroad.",
    "How do birds find their way when they migrate?",
    "What makes a good teacher?",
    "Explain what a black hole is.",
    "Describe a walk through a forest in autumn.",
    "Why do we need sleep?",
    "How did the printing press change Europe?",
    "Give me advice on learning the piano.",
    "What is the water cycle?",
]
WORK = ["prose", "sampled", "quoting", "unmatched", "batch"]


def scramble(ids: list[int], logits) -> None:
    """Force a sequence in which pairs of tokens recur, but never with the same successor.

    Lookups often find a draft in it, and a drafter knows nothing of it: none comes true.
    """
    tried = {c for a, b, c in zip(ids, ids[1:], ids[2:], strict=False) if [a, b] == ids[-2:]}
    left = sorted(set(range(1000, 1012)) - tried)
    logits[random.Random(len(ids)).choice(left)] = 1e9


def run(llm: LLM, work: str, turn: int, tokens: int) -> tuple[list[list[int]], float, float]:
    """The tokens, and the seconds of the whole call and of its decoding alone."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = chats if work == "batch" else [chats[turn % len(chats)]]
    settings = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    if work == "sampled":
        settings |= {"temperature": 0.7, "seed": turn}
    elif work == "quoting":
        prompts = [f"Text: {PASSAGE}\n\nThe same text again: The harbour"]
        settings["max_tokens"] = min(tokens, 64)
    elif work == "unmatched":
        settings["logits_processor"] = scramble
    start = perf_counter()
    done = llm.generate_batch(prompts, **settings)
    seconds = perf_counter() - start
    decoding = max(each.total_time for each in done) - max(d.time_to_first_token for d in done)
    return [each.token_ids for each in done], seconds, decoding


def compare(plain: LLM, others: dict[str, LLM], work: str, rounds: int, tokens: int) -> None:
    before = {name: llm.stats() for name, llm in others.items()}
    runs = {llm: [] for llm in (plain, *others.values())}
    for turn in range(rounds):
        for llm in reversed(runs) if turn % 2 else runs:
            runs[llm].append(run(llm, work, turn, tokens))
    for name, llm in others.items():
        pairs = list(zip(runs[plain], runs[llm], strict=True))
        if any(slow[0] != fast[0] for slow, fast in pairs):
            raise SystemExit(f"speculate={name!r} changed the tokens of {work!r}.")
        whole, decoding = ([slow[i] / fast[i] for slow, fast in pairs] for i in (1, 2))
        after = llm.stats()
        print(
            f"{work:10} {name:6} request {median(whole):.2f}x, "
            f"decoding {median(decoding):.2f}x ({min(decoding):.2f} to {max(decoding):.2f}), "
            f"accepted {after.accepted_tokens - before[name].accepted_tokens} "
            f"of {after.drafted_tokens - before[name].drafted_tokens}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--speculate", nargs="+", default=["auto", "self", "ngram"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
    args = parser.parse_args()

    options = {"precision": args.precision, "prefix_cache": False, "max_length": 1024}
    with suppress(ModelError):
        LLM(args.model, speculate="self", **options).close()
    plain = LLM(args.model, speculate=None, **options)
    others = {name: LLM(args.model, speculate=name, **options) for name in args.speculate}
    for llm in (plain, *others.values()):
        llm.generate("Hello", max_tokens=6, ignore_eos=True)  # It maps the weights.
    for work in args.work:
        compare(plain, others, work, args.rounds, args.tokens)


if __name__ == "__main__":
    main()
