"""Turn the rows of a file into records, and records into prompts. Data, tasks, tools and chat templates meet here."""
