"""The globals that ptfmt knows: how each is built when read, and reduced when written."""
