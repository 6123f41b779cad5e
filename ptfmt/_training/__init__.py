"""What a training loop calls: filling a live model, and saving while the loop goes on."""
