"""What a checkpoint holds, whatever its format: storages, tensors and other values."""
