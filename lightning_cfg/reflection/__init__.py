"""Names, bytecode and class introspection, shared by `make.py` and the serializer."""
