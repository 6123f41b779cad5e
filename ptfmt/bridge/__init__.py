"""torch's own objects, in and out, for a process that has torch."""
