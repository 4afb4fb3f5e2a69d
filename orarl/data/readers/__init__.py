"""One reader for each kind of source. Each yields pairs of where a row is, and the row as it was written."""
