"""The stored forms of a graph: the JSON document, YAML, Fiddle's JSON and the data file."""
