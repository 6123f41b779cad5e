"""Writing the pickle that torch would write."""
