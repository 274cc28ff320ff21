"""Native samplers that differ from a neutral one only in what a test names."""

from kvdecode.runtime import Sampler

NEUTRAL = {
    "prompt": [],
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "logit_bias": {},
    "min_tokens": 0,
    "stop_ids": [],
    "seed": 0,
}


def sampler(generated=(), mask=None, **chosen):
    result = Sampler(**NEUTRAL | chosen)
    result.allow(mask)
    for token in generated:
        result.accept(token)
    return result
