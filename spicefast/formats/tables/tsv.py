"""TSV. It uses the CSV reader, which detects the tab separator."""

from functools import partial

from spicefast.formats.tables import delimited

can_read = delimited.can_read
read = delimited.read
write = partial(delimited.write, separator="\t")
