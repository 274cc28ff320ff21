"""Speculation that no clock steers."""

from kvdecode.engine.step_costs import StepCosts


def eager(llm, price=0.01, cheap_tokens=256):
    """By default it drafts in any batch."""
    if speculator := llm._loop.speculator:
        speculator.clock, speculator.costs = lambda: 0.0, StepCosts(cheap_tokens)
        if speculator.drafter:
            speculator.drafter.price = price
    return llm
