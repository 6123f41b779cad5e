"""Things that hold files (folders, and zip and tar archives), and the inputs of one call."""
