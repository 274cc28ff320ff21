"""A GPU shows that it computes a model rightly before it is trusted with it."""

from kvdecode.check.agreement import Agreement
from kvdecode.check.candidate import Candidate
from kvdecode.check.ladder import MismatchError, Trial, open_checked

__all__ = ["Agreement", "Candidate", "MismatchError", "Trial", "open_checked"]
