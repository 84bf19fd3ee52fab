"""The audit of an untrusted graph, and the limits on the cost of building it."""
