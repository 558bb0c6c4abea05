"""The report of a run: its schema, its figures and its views. Each is imported when it is needed."""
