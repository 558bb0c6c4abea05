"""Changes to the copy of a model that is run, which show what happens inside it."""
