"""The zip container: its records, where they go, and reading and writing them."""
