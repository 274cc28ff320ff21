"""From a request's parameters to the sampler that draws its tokens."""

from kvdecode import runtime
from kvdecode.engine.ending import Ending
from kvdecode.params import SamplingParams
from kvdecode.runtime.sampler import Rule
from kvdecode.text import GenerationConfig
from kvdecode.text.grammar import Guide, ReasoningGuide


class _GuidedSampler(runtime.Sampler):
    """Draws only what its guide allows, and takes the guide along."""

    _guide: Guide | ReasoningGuide | None = None

    def follow(self, guide: Guide | ReasoningGuide) -> None:
        self._guide = guide
        self.allow(guide.mask)

    def accept(self, token: int, /) -> None:
        super().accept(token)
        if self._guide is not None:
            self._guide.accept(token)
            self.allow(self._guide.mask)


def make_sampler(
    params: SamplingParams,
    config: GenerationConfig,
    prompt: list[int],
    ending: Ending,
    rules: tuple[list[Rule], list[Rule]],
    seed: int,
    guide: Guide | ReasoningGuide | None,
    generated: list[int],
) -> runtime.Sampler:
    """One that has accepted the `generated` tokens. It takes over `guide`, which has too.

    `rules` are the request's, and then the model's, which give way to the request's grammar.
    """

    def setting(name: str, neutral: float) -> float:
        value = getattr(params, name)
        return float(config.sampling.get(name, neutral) if value is None else value)

    asked = (params.temperature, params.top_k, params.top_p, params.min_p)
    samples = config.do_sample or any(value is not None for value in asked)
    top_k = config.sampling.get("top_k", 0) if params.top_k is None else params.top_k
    sampler = (runtime.Sampler if guide is None else _GuidedSampler)(
        prompt,
        temperature=setting("temperature", 1) if samples else 0.0,
        top_k=int(min(top_k, 2**31)),
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 0),
        repetition_penalty=setting("repetition_penalty", 1),
        presence_penalty=setting("presence_penalty", 0),
        frequency_penalty=setting("frequency_penalty", 0),
        logit_bias={int(token): float(bias) for token, bias in (params.logit_bias or {}).items()},
        min_tokens=int(min(ending.min_tokens, 2**62)),
        stop_ids=list(ending.withheld),
        seed=seed,
        rules=rules[0],
        yielding_rules=rules[1],
        logprobs=None if params.logprobs is None else int(min(params.logprobs, 2**31)),
    )
    # A GPU gives the log-probability of the token that it draws, and not of a forced one.
    forces = params.logprobs is not None and bool(ending.forced)
    sampler.reads_logits = forces or params.prompt_logprobs is not None
    for token in generated:
        sampler.accept(token)
    if isinstance(sampler, _GuidedSampler) and guide is not None:
        sampler.follow(guide)
    return sampler
