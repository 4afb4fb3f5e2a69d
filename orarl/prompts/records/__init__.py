"""From the rows of a file to its schema and its records."""
