"""Traverse, select, count and audit the parameters of a model. Requires no Trainer."""
