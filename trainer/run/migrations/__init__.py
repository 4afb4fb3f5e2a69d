"""Turn what an earlier release stored into what this one would have. No other code knows formats 1 and 2.

Release 0.1.0 wrote format 1, and the release after it format 2.

- `files.py` and `protocol.py` give a stored file today's keys as it is read.
- `progress.py` reads the file of a prediction that an earlier release left unfinished.
- `settings.py` finds the settings that keep an old run's command meaning what it meant.
- `derived_fields.py` tells which of an old run's `data.fields` came from its records.
- `fingerprints.py` replaces an old checkpoint's digests by today's, where the run can be shown to be the same.
- `format_1_fixes.py` explains why the same files may give other examples than in format 1.

Nothing is written until the run is resumed.
"""
