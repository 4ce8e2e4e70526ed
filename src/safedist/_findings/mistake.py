"""What every mistake of a script has, and the phrases that several share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Sequence

from .._base.ranks import name_ranks
from .._base.text import capitalized

_MOST_NAMED = 6


@dataclass(frozen=True)
class Mistake(ABC):
    """Why a job has failed. One is made only where the evidence shows it."""

    @abstractmethod
    def advice(self) -> str:
        """What to change in the script."""


@dataclass(frozen=True)
class PlainMistake(Mistake):
    """A mistake whose advice is always the same."""

    text: str

    def advice(self) -> str:
        return self.text


def advice_on(mistake: Mistake | None) -> str:
    """The advice on a mistake, or "" if none is known."""
    return mistake.advice() if mistake else ""


def ranks_as_subject(ranks: Sequence[int], singular: str = "", plural: str = "") -> str:
    return capitalized(name_ranks(ranks, singular, plural))


def first_few(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return separator.join(items[:_MOST_NAMED]) + more
