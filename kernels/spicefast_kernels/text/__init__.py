"""Parse and format text, and order a table's rows."""
