"""Make fixed dims of the inputs dynamic, by rewriting the nodes in which an exporter baked their sizes."""
