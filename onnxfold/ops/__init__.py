"""What is known about each operator: its traits, and how to read a node of it at any opset."""
