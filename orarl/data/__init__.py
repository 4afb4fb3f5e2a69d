"""Where records come from, how their files and media are read, and in which order they are drawn."""
