"""The errors that users can act on. Each message gives the location, the cause and the fix."""


class SpicefastError(Exception):
    """The base of every error that spicefast raises on purpose.

    Example:
        >>> issubclass(spicefast.DataError, spicefast.SpicefastError)
        True
    """


class DataError(SpicefastError, ValueError):
    """A data file, a model file or an in-memory input is malformed.

    Example:
        >>> try:
        ...     spicefast.Model.open(b"not a model", "model.zip")
        ... except spicefast.DataError as error:
        ...     print(error)
        model.zip: not a spicefast model. ...
    """


class UsageError(SpicefastError, ValueError):
    """The options are wrong or contradict each other.

    Example:
        >>> try:
        ...     spicefast.train([["open", "save"]], threads=0)
        ... except spicefast.UsageError as error:
        ...     print(error)
        threads is 0. It takes whole numbers from 1 to 1,024.
    """


class UnavailableError(SpicefastError, RuntimeError):
    """A device or an optional package is missing.

    Example:
        >>> rankings = spicefast.train([["open", "save"]], "kn").rank([["open"]])
        >>> try:
        ...     frame = rankings.to_pandas()
        ... except spicefast.UnavailableError:
        ...     frame = rankings.to_polars()
    """
