"""Files that cannot be read: saying what is wrong with them, and rescuing what is left."""
