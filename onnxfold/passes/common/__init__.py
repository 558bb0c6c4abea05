"""What the rules of several topics share."""
