"""From the rows of a file to records and prompts. This is where data, tasks, tools and a chat template meet."""
