"""A sequence that the caller keeps: append to it, generate from it, rewind, fork and save it."""

from kvdecode.context.context import Context, restore
from kvdecode.context.conversation import Conversation

__all__ = ["Context", "Conversation", "restore"]
