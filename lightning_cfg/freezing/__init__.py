"""Freeze and unfreeze parameters and running statistics, directly or on a schedule."""
