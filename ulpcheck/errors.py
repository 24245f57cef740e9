"""Misuse. numpy and torch raise ValueError and TypeError too, and from them those mean a bug."""


class BadValue(ValueError):
    """ulpcheck was given a value that it cannot use. The message has the remedy."""


class BadType(TypeError):
    """ulpcheck was given the wrong kind of thing. The message has the remedy."""


MISUSE = (BadValue, BadType)


class OutsideDomain(BadValue):
    """A case that says nothing of a kernel, since the formula has no one result for it."""
