"""Coverage-guided fuzzing of ptfmt's parsers. `python -m fuzz --help` says how to run it."""
