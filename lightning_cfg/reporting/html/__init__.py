"""The HTML report: view models in Python, markup in ``templates/``."""
