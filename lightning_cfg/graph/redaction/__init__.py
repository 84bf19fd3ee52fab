"""Detection of secrets, and their removal from everything that is stored or logged."""
