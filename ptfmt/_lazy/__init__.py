"""The rules behind computed tensors, and their evaluation. `ptfmt.lazy` is the public face."""
