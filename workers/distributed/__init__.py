"""Workers on several ranks, under Ray."""
