"""A sequence that the caller keeps: append to it, generate from it, rewind, fork and save it."""

from kvdecode.context.context import Context
from kvdecode.context.conversation import Conversation
from kvdecode.context.loops import Home, Loops
from kvdecode.context.restoring import restore

__all__ = ["Context", "Conversation", "Home", "Loops", "restore"]
