"""Writing a checkpoint anew: converted, repacked or salvaged."""
