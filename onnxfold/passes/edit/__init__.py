"""Changes to a model that the user asks for: its interface and its precision."""
