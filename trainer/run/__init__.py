"""The run folder: what it holds, its checkpoints and exports, and how a job resumes it or branches from it.

Start with `layout.py`, which says what a folder holds. `settings.py` resolves a job's config against a folder, and
`start.py` decides from which state the job goes on. Only `migrations/` knows what earlier releases stored.
"""
