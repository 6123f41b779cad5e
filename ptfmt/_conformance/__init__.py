"""The conformance kit: the cases of spec/, and the means to run them on any reader or writer."""
