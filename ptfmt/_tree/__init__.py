"""The saved structure: surveying it, naming its tensors, and rebuilding it."""
