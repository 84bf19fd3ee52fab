"""Read config files: YAML and JSON syntax, inheritance, placeholders and pools. Never imports torch."""
