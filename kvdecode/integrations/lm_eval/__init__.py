"""Importing this gives lm-evaluation-harness the model type `kvdecode`."""

from kvdecode.integrations.extras import needs

with needs("eval"):
    from kvdecode.integrations.lm_eval.model import KVDecodeLM

__all__ = ["KVDecodeLM"]
