"""Helpers that the tests of `spicefast.data` share."""


def to_lists(corpus):
    return [row.tolist() for row in corpus]
