"""What a device supports."""
