"""One module for each file format. Each turns a source into `Contents`."""
