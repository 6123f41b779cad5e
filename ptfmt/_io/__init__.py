"""Bytes in and out: all that the library asks of the operating system and the network."""
