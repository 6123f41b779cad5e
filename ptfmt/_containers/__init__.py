"""Things that hold files: folders, zip and tar archives, and searching them."""
