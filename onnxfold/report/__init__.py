"""Views of a run's report: terminal, JSON, Markdown, JUnit and HTML. Each is imported when it is needed."""
