"""Writing a checkpoint anew: converted, repacked, salvaged, or as a skeleton from a spec."""
