"""One request's way from logits to a token, and the rules that it can follow."""

from kvdecode._core import BanAt, NoRepeat, PhraseBias, Rule, Sampler

__all__ = ["BanAt", "NoRepeat", "PhraseBias", "Rule", "Sampler"]
