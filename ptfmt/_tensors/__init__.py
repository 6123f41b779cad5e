"""The kinds of tensor: dense views of a storage, and those made of dense parts."""
