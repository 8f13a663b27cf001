"""How many tokens a call of a method takes, and how they follow each other."""

from typing import NamedTuple

from qexport.files.schema import Record


class Method(NamedTuple):
    name: str
    tokens: int  # in one call
    context: int  # the columns of its mask: the cache's slots, and then the call's tokens

    @property
    def slots(self) -> int:
        return self.context - self.tokens


class Sinks(Record):
    """What an eviction does to a full cache."""

    tokens: int  # the first ones, which stay
    batch: int  # how many of the oldest others go


class Lookahead(Record):
    """The shape of a call in lookahead decoding (Fu et al., arXiv:2402.02057)."""

    window: int  # how many continuations are drafted side by side
    ngram: int  # the most tokens that a call can give
    guesses: int  # how many n-grams a call verifies

    @property
    def tokens(self) -> int:
        """The runner's mask is undefined for any further ones, so the method has exactly these."""
        return (self.window + self.guesses) * (self.ngram - 1)

    @property
    def parents(self) -> list[int]:
        """The token that each one follows; -1 is the cache. Drafts come first, level by level, and then guesses."""
        parents = [*range(-1, self.window - 1), *range(self.window * (self.ngram - 2))]
        for _ in range(self.guesses):
            parents += [0, *range(len(parents), len(parents) + self.ngram - 2)]
        return parents
